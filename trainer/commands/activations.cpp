#include "activations.h"

#include <malloc.h>

#include <lockstep/trainer/run/gpu_memory.h>

namespace lockstep::trainer {
namespace {

// Computes the loss of so many samples, on that device.
using Forward = std::function<at::Tensor(int64_t samples, c10::Device device)>;

int64_t heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

// What the heap gives back when the graph of two samples is dropped. The weights need no storage.
int64_t measure_on_cpu(const Forward& forward, int64_t rows) {
  at::Tensor output = forward(2, at::kCPU);
  const int64_t with_graph = heap_bytes();
  output.reset();
  return std::max<int64_t>(with_graph - heap_bytes(), 0) / 2 * rows;
}

// The allocator's peak for two sizes of batch, carried on in a line. That takes in what a formula
// would miss: autocast's copies of the weights, workspaces, and backward's own temporaries.
int64_t measure_on_gpu(torch::nn::Module& model, const nn::Weights& weights, const Forward& forward,
                       int64_t rows, c10::Device gpu) {
  nn::fill(model, weights, gpu);
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) parameter.mutable_grad() = at::zeros_like(parameter);
  }
  const int64_t at_rest = gpu_memory(gpu).allocated.current;
  const auto peak = [&](int64_t samples) {
    at::accelerator::resetPeakStats(gpu.index());
    forward(samples, gpu).sum().backward();
    return gpu_memory(gpu).allocated.peak - at_rest;
  };
  peak(2);  // The first run also checks the kernels and creates the workspaces.
  const int64_t of_two = peak(2);
  return of_two + ((peak(4) - of_two) / 2 * (rows - 2));
}

}  // namespace

int64_t measure_activations(const RunContext& run, int64_t rows) {
  Task& task = *run.task;
  int64_t readable = 0;
  while (readable + 1 < task.train->size() && task.train->load({{readable}}).size() == 0)
    ++readable;
  const Forward forward = [&](int64_t samples, c10::Device on) {
    data::Batch batch = task.train->load({std::vector(samples, readable)});
    for (auto& [name, tensor] : batch.tensors) {
      if (!batch.on_host.contains(name)) tensor = tensor.to(on);
    }
    const Autocast autocast(on, on.is_cpu() ? at::kFloat : run.precision());
    std::map<std::string, Mean> means;
    Step step{.training = true, .means = means};
    return task.loss(batch, step).sum;
  };
  run.set_training(true);
  const c10::Device device = run.group().device();
  const int64_t on_cpu = measure_on_cpu(forward, rows);
  if (device.is_cpu()) return on_cpu;
  try {
    return measure_on_gpu(*task.model, run.weights, forward, rows, device);
  } catch (const c10::OutOfMemoryError&) {
    // An estimate is most wanted for a model that does not fit.
    return on_cpu;
  }
}

}  // namespace lockstep::trainer
