#pragma once

#include <torch/nn/module.h>

#include <lockstep/core/backward/saved_tensors.h>

namespace lockstep::detail {

/// The values that a module's buffers had at one moment. A forward can be run on them again, and
/// then leaves no trace, such as a second batch in BatchNorm's statistics.
class BufferSnapshot {
 public:
  explicit BufferSnapshot(const torch::nn::Module& module);

  /// While the result lives, the module's buffers have those values. Then they get back what they
  /// had before.
  [[nodiscard]] Scope swap_in() const;

 private:
  struct Entry {
    std::string name;
    at::Tensor copy;
  };

  const torch::nn::Module* module_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::detail
