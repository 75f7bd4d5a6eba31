// The checks that `main` runs, and how they fail.
#pragma once

#include <filesystem>
#include <source_location>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

namespace compat {

namespace fs = std::filesystem;
namespace io = lockstep::io;
namespace nn = lockstep::nn;
using at::Tensor;
using lockstep::DistributedDataParallel;
using lockstep::ProcessGroup;
using lockstep::Sharding;
using Line = std::source_location;
using NamedTensors = std::map<std::string, Tensor>;

void check_options();
void check_group(const ProcessGroup& group, const fs::path& output);
void check_stop_signals(const ProcessGroup& group, const lockstep::StopSignals& stop);
void check_layers(const ProcessGroup& group);
void check_loader(const ProcessGroup& group);
void check_training(const ProcessGroup& group);
void check_checkpoints(const ProcessGroup& group, const fs::path& output);
void check_files(const ProcessGroup& group, const fs::path& inputs, const fs::path& output);
void check_vision_models();
void check_language_models(const fs::path& inputs);

inline void expect(bool condition, Line line = Line::current()) {
  if (condition) return;
  throw std::runtime_error(
      c10::str("the check at ", line.file_name(), ":", line.line(), " failed."));
}

inline void expect_close(const Tensor& found, const Tensor& wanted, double tolerance = 1e-4,
                         Line line = Line::current()) {
  expect(found.sizes() == wanted.sizes(), line);
  expect(found.to(at::kDouble).allclose(wanted.to(at::kDouble), tolerance, tolerance), line);
}

inline void expect_close(double found, double wanted, Line line = Line::current()) {
  expect(std::abs(found - wanted) < 1e-9, line);
}

template <class Error = std::invalid_argument>
void expect_throws(const std::function<void()>& work, Line line = Line::current()) {
  bool threw = false;
  try {
    work();
  } catch (const Error&) {
    threw = true;
  }
  expect(threw, line);
}

/// Numbers between -1 and 1 that are the same on every rank, and draw on no generator.
inline Tensor pattern(at::IntArrayRef shape, double phase = 0) {
  const Tensor index = at::arange(c10::multiply_integers(shape), at::kDouble);
  return (index.square() * 0.37 + index + phase).sin().to(at::kFloat).view(shape);
}

/// Copies of the parameters and buffers of a model that is not fully sharded.
inline NamedTensors copy_state(const torch::nn::Module& model) {
  NamedTensors copies;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) copies[item.key()] = item.value().detach().clone();
  }
  return copies;
}

}  // namespace compat
