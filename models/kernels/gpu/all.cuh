#pragma once

// Every kernel. Include device.cuh first, or the simulator's version of it.
#include <lockstep/models/kernels/gpu/conv.cuh>
#include <lockstep/models/kernels/gpu/dropout.cuh>
#include <lockstep/models/kernels/gpu/norm.cuh>
#include <lockstep/models/kernels/gpu/pointwise.cuh>
#include <lockstep/models/kernels/gpu/scan.cuh>
#include <lockstep/models/kernels/gpu/shifted_exp.cuh>
#include <lockstep/models/kernels/gpu/sums.cuh>
