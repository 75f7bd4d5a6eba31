#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::io {

using Metadata = std::map<std::string, std::string>;

/// A tensor in a file. Nothing is read until it is asked for, and then always to the CPU.
struct StoredTensor {
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  /// `count` elements from `first` on, in row-major order, as a flat tensor.
  std::function<at::Tensor(int64_t first, int64_t count)> read_range;

  int64_t numel() const { return c10::multiply_integers(shape); }
  at::Tensor read() const { return read_range(0, numel()).view(shape); }
};

struct TensorFile {
  std::filesystem::path path;
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;

  /// Throws std::invalid_argument if there is no such tensor.
  const StoredTensor& at(const std::string& name) const;
};

/// Throws std::invalid_argument, with the path and the fault, if the file is not whole and sound.
TensorFile open_safetensors(const std::filesystem::path& path);

/// A model's weights, from safetensors or from what torch.save writes. In the latter, nothing is
/// executed; the state dict may lie under a key such as `model`, or with `ema` under `model_ema`.
/// A prefix such as `module.` on every name is dropped.
TensorFile open_weights(const std::filesystem::path& path, bool ema = false);

/// The file appears whole or not at all. The tensors may be on any device.
void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, at::Tensor>& tensors,
                      const Metadata& metadata = {});

}  // namespace lockstep::io
