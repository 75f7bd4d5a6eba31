#pragma once

// The scans are declared beside their kernels. A program that uses them alone needs only
// `lockstep::ops`.
#include <lockstep/ops/scan.h>
