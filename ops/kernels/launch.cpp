#include "launch.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace lockstep::models::kernels {
namespace {

// at::parallel_for is a macro over OpenMP, and would run on one thread unless we were compiled with
// the same OpenMP as LibTorch. TensorIterator's loop is compiled into LibTorch.
void in_parallel(int64_t tasks, const std::function<void(int64_t)>& work) {
  const at::Tensor indices = at::arange(tasks);
  at::TensorIteratorConfig().add_const_input(indices).build().for_each(
      [&](char** data, const int64_t* strides, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          work(*reinterpret_cast<const int64_t*>(data[0] + (i * strides[0])));
        }
      },
      /*grain_size=*/1);
}

bool is_aligned(const at::Tensor& tensor) {
  return tensor.is_cpu() ||
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % (kPack * tensor.itemsize()) == 0;
}

Array array_of(const at::Tensor& tensor, const void* data) {
  int64_t span = tensor.numel() > 0 ? 1 : 0;
  for (int64_t dim = 0; dim < tensor.dim() && span > 0; ++dim)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {const_cast<void*>(data), span * static_cast<int64_t>(tensor.itemsize()),
          type_of(tensor.scalar_type())};
}

}  // namespace

Type type_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return Type::fp32;
  return dtype == at::kHalf ? Type::fp16 : Type::bf16;
}

Array input(const at::Tensor& tensor) {
  return tensor.defined() ? array_of(tensor, tensor.const_data_ptr()) : Array();
}

Array output(const at::Tensor& tensor) {
  Array array = tensor.defined() ? array_of(tensor, tensor.data_ptr()) : Array();
  array.is_written = true;
  return array;
}

bool has_kernels(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) return false;
  if (tensor.layout() != at::kStrided || tensor.dim() == 0) return false;
  // A GPU's kernels count their rows and their threads in 32 bits.
  return tensor.is_cpu() ||
         (tensor.is_cuda() && tensor.size(-1) % kPack == 0 && tensor.numel() / kPack <= INT32_MAX);
}

at::Tensor packed(const at::Tensor& tensor) {
  if (!tensor.defined() || (tensor.is_contiguous() && is_aligned(tensor))) return tensor;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

at::Tensor packed_floats(const at::Tensor& tensor) {
  return tensor.defined() ? packed(tensor.to(at::kFloat)) : tensor;
}

at::Tensor as_rows(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const at::Tensor rows = tensor.reshape({-1, tensor.size(-1)});
  const bool fits =
      rows.stride(1) == 1 && (rows.is_cpu() || rows.stride(0) % kPack == 0) && is_aligned(rows);
  return fits ? rows : rows.clone(at::MemoryFormat::Contiguous);
}

void plan_rows(RowProblem& problem, int64_t rows, int64_t channels, c10::Device device,
               int64_t rows_per_gpu_task) {
  constexpr int64_t kElementsOnCpu = 1 << 15;
  problem.rows = rows;
  problem.channels = static_cast<int>(channels);
  problem.rows_per_task =
      device.is_cpu() ? std::max<int64_t>(kElementsOnCpu / channels, 32) : rows_per_gpu_task;
  problem.tasks = divide_up(rows, problem.rows_per_task);
}

int64_t threads_in_wave(c10::Device gpu) {
  const c10::DeviceGuard guard(gpu);
  return int64_t{multiprocessors()} * kResidentThreads;
}

int64_t rows_for_waves(c10::Device device, int waves, int64_t rows, int64_t threads_per_row,
                       int64_t least) {
  if (device.is_cpu()) return least;
  const int64_t tasks = std::max<int64_t>(waves * threads_in_wave(device) / threads_per_row, 1);
  return std::max(divide_up(rows, tasks), least);
}

at::Tensor sum_of_parts(const at::Tensor& parts) {
  if (parts.size(0) == 0) return parts.sum(0);
  if (parts.size(0) == 1) return parts[0];
  const at::Tensor sums = parts.new_empty(parts.sizes().slice(1));
  ColumnSums problem;
  problem.rows = static_cast<int>(parts.size(0));
  problem.columns = sums.numel();
  problem.tasks = divide_up(problem.columns, ColumnSums::kColumns);
  problem.arrays = {input(parts), output(sums)};
  launch(problem, parts.device());
  return sums;
}

void launch(const AnyProblem& problem, c10::Device device) {
  const int64_t tasks = std::visit([](const Problem& each) { return each.tasks; }, problem);
  if (tasks == 0) return;
  if (device.is_cuda()) {
    const c10::DeviceGuard guard(device);
    return run_on_gpu(problem);
  }
  if (tasks > 1 && at::get_num_threads() > 1)
    return in_parallel(tasks, [&](int64_t task) { run_on_cpu(problem, task); });
  for (int64_t task = 0; task < tasks; ++task) run_on_cpu(problem, task);
}

}  // namespace lockstep::models::kernels
