#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/models/kernels/problems.h>

namespace lockstep::models::kernels {

/// An undefined tensor gives a null array.
Array input(const at::Tensor& tensor);
Array output(const at::Tensor& tensor);

/// Whether the kernels take such a tensor, by its device, its dtype and on a GPU its last size.
bool has_kernels(const at::Tensor& tensor);

/// The tensor itself if it is contiguous and aligned, or undefined. Otherwise a copy.
at::Tensor packed(const at::Tensor& tensor);
/// The same as [rows, channels], where the rows may lie apart.
at::Tensor as_rows(const at::Tensor& tensor);

inline int64_t divide_up(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

/// Shares rows out by the shape alone, so that sums over them have the same order in every run.
/// `least_on_gpu` keeps down the partial sums that a task writes.
void plan_rows(RowProblem& problem, int64_t rows, int64_t channels, c10::Device device,
               int64_t least_on_gpu = 1);
/// The same, and on a GPU it shares out the channels too.
void plan_tiles(TileProblem& problem, int64_t rows, int64_t channels, c10::Device device);

/// Runs all tasks: on a GPU's current stream, or on LibTorch's threads.
void launch(const AnyProblem& problem, c10::Device device);

}  // namespace lockstep::models::kernels
