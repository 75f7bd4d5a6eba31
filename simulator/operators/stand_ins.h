#pragma once

// Most operators are simulated by their own CUDA host code and their own CPU kernel. The stand-ins
// are for those that lack one of the two.
#include <ATen/core/Generator.h>
#include <ATen/core/boxing/KernelFunction.h>

namespace lockstep::simulator {

struct StandIn {
  /// Takes the place of host code that needs cuDNN. It checks the GPU tensors, allocates the
  /// results, and counts as one launch.
  std::optional<c10::KernelFunction> allocate = {};
  /// Takes the place of a missing CPU kernel. 16-bit tensors reach it in fp32. It may leave a
  /// result undefined that only another stand-in would read.
  std::optional<c10::KernelFunction> compute = {};
};

/// By operator name, with its overload after a dot if it has one.
using StandIns = std::map<std::string, StandIn>;

template <class Function>
c10::KernelFunction boxed(Function* function) {
  return c10::KernelFunction::makeFromUnboxedRuntimeFunction(function);
}

void add_attention(StandIns& all);
void add_convolution(StandIns& all);
void add_layers(StandIns& all);
void add_normalization(StandIns& all);
void add_recurrent_cells(StandIns& all);

/// Where a GPU's generator stood when an operator was called. Its random numbers follow from that,
/// though they are not those of a real GPU.
struct PhiloxState {
  uint64_t seed = 0;
  uint64_t offset = 0;
  /// In a CUDA graph, each replay has its seed and its first offset here, and `offset` counts on.
  const int64_t* replay_seed = nullptr;
  const int64_t* replay_offset = nullptr;

  /// With those read, which is right only while the operator runs.
  PhiloxState now() const;
  at::Generator cpu_generator() const;
};

/// That of the operator which this thread is computing.
PhiloxState& philox_state();

using OptionalTensor = std::optional<at::Tensor>;

inline bool given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

}  // namespace lockstep::simulator
