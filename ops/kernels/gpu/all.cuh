#pragma once

// Every kernel. Include device.cuh first, or the simulator's version of it.
#include <lockstep/ops/kernels/gpu/conv.cuh>
#include <lockstep/ops/kernels/gpu/dropout.cuh>
#include <lockstep/ops/kernels/gpu/norm.cuh>
#include <lockstep/ops/kernels/gpu/pointwise.cuh>
#include <lockstep/ops/kernels/gpu/scan.cuh>
#include <lockstep/ops/kernels/gpu/shifted_exp.cuh>
#include <lockstep/ops/kernels/gpu/sums.cuh>
