#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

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

struct LOCKSTEP_API TensorFile {
  std::filesystem::path path;
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
  /// The keys and names in the file that hold tensors which are not in `tensors`.
  std::vector<std::string> left_out = {};

  /// The tensors whose names start with `prefix`, without it. Throws, listing the names, if there
  /// are none.
  TensorFile under(std::string prefix) const;

  /// Throws std::invalid_argument if there is no such tensor.
  const StoredTensor& at(const std::string& name) const;
};

/// Throws std::invalid_argument, with the path and the fault, if the file is not whole and sound.
LOCKSTEP_API TensorFile open_safetensors(const std::filesystem::path& path);

struct WeightsOptions {
  /// Where the state dict lies in what torch.save wrote, such as "teacher" or "nets.generator". By
  /// default it is found under a usual key such as `model`, or is the only one.
  std::string key = {};
  /// Takes only the tensors whose names start with this, and drops it from them.
  std::string prefix = {};
  /// Without a `key`, looks under the usual keys of an EMA, such as `model_ema`.
  bool ema = false;
};

/// A model's weights, from safetensors or from what torch.save writes. In the latter, nothing is
/// executed. The `module.` of DDP and the `_orig_mod.` of torch.compile are dropped from the names.
LOCKSTEP_API TensorFile open_weights(const std::filesystem::path& path,
                                     const WeightsOptions& options = {});

/// The file appears whole or not at all. The tensors may be on any device.
LOCKSTEP_API void save_safetensors(const std::filesystem::path& path,
                                   const std::map<std::string, at::Tensor>& tensors,
                                   const Metadata& metadata = {});

}  // namespace lockstep::io
