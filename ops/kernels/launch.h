#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/ops/kernels/problems.h>

namespace lockstep::models::kernels {

Type type_of(at::ScalarType dtype);

/// An undefined tensor gives a null array.
Array input(const at::Tensor& tensor);
Array output(const at::Tensor& tensor);

/// Whether the kernels take such a tensor, by its device, its dtype and on a GPU its sizes.
bool has_kernels(const at::Tensor& tensor);

/// The tensor itself if it is contiguous and aligned, or undefined. Otherwise a copy.
at::Tensor packed(const at::Tensor& tensor);
/// The same in fp32.
at::Tensor packed_floats(const at::Tensor& tensor);
/// The same as [rows, channels], where the rows may lie apart.
at::Tensor as_rows(const at::Tensor& tensor);

/// Shares rows out by the shape alone, so that sums over them have the same order in every run.
void plan_rows(RowProblem& problem, int64_t rows, int64_t channels, c10::Device device,
               int64_t rows_per_gpu_task);

/// The threads that the GPU holds at once.
int64_t threads_in_wave(c10::Device gpu);

/// For a GPU's tasks that each write partial sums, and so should be few. They take enough rows that
/// their threads fit in so many waves, but at least `least`. A CPU needs no such number.
int64_t rows_for_waves(c10::Device device, int waves, int64_t rows, int64_t threads_per_row,
                       int64_t least);

/// `parts.sum(0)`, of a contiguous tensor in fp32.
at::Tensor sum_of_parts(const at::Tensor& parts);

/// Runs all tasks: on a GPU's current stream, or on LibTorch's threads.
void launch(const AnyProblem& problem, c10::Device device);

}  // namespace lockstep::models::kernels
