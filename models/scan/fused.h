#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/models/scan.h>
#include <lockstep/models/scan/problem.h>

namespace lockstep::models::scan {

/// A kernel that takes whole problems in each dtype, as the GPU's does.
struct Grid {
  void (*fp32)(Pass, const Problem<float>&);
  void (*fp16)(Pass, const Problem<c10::Half>&);
  void (*bf16)(Pass, const Problem<c10::BFloat16>&);
};

/// `cross_scan` with the given kernel, or with the CPU's if it is null.
at::Tensor fused(const CrossScan& inputs, const Grid* grid);

/// Throws unless the kernel agrees with the reference, forward and backward, on a small problem.
void check_against_reference(const Grid& grid, c10::Device device, at::ScalarType dtype);

}  // namespace lockstep::models::scan
