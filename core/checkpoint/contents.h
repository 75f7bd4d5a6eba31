#pragma once

#include <set>

#include <lockstep/core/params/replica.h>
#include <lockstep/io/tensor_file.h>

namespace lockstep::detail {

/// What an `Archive` writes to or reads from.
struct Contents {
  /// A tensor in one rank's file: the whole, or a run of it.
  struct Piece {
    io::StoredTensor stored;
    TensorShard place;  // without values
  };

  int rank = 0;
  bool loading = false;
  /// When loading: this rank's device.
  c10::Device device = c10::kCPU;
  /// The keys of the tracked tensors that were on a GPU when they were saved.
  std::set<std::string> on_gpu = {};
  /// When saving: copies on the CPU of what this rank has to write.
  std::map<std::string, TensorShard> snapshot = {};
  /// For a `Rollback`: the bytes that further copies may take before `TooLarge` is thrown. If it is
  /// set, the copies stay on their devices.
  std::optional<int64_t> room = {};
  struct TooLarge {};
  /// When loading: the pieces in all ranks' files.
  std::map<std::string, std::vector<Piece>> pieces = {};
  /// The keys of the parameters of the modules so far, by which optimizers file their state.
  std::map<const void*, std::string> parameter_keys = {};
  /// Those parameters by their keys.
  std::map<std::string, at::Tensor> parameters = {};
  /// The attached models that they belong to.
  ReplicaSet replicas = {};
};

}  // namespace lockstep::detail
