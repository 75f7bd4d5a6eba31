#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/core/model_view.h>
#include <lockstep/export.h>
#include <lockstep/io/tensor_file.h>

namespace lockstep {

/// Collective. Rank 0 writes the model's parameters and buffers as safetensors, whole or not at
/// all. A sharded model is gathered one tensor at a time.
LOCKSTEP_API void save_weights(const ProcessGroup& group, const ModelView& model,
                               const std::filesystem::path& path, const io::Metadata& metadata = {},
                               Site = Site::current());

/// The same for tensors of a model under names of your choice. If `values` is given, it supplies
/// what is written under each name, and is called on every rank.
LOCKSTEP_API void save_weights(const ProcessGroup& group,
                               const std::map<std::string, at::Tensor>& tensors,
                               const std::filesystem::path& path, const io::Metadata& metadata = {},
                               const nn::Weights& values = {}, Site = Site::current());

/// The whole value of a parameter. Collective if it is fully sharded.
LOCKSTEP_API at::Tensor whole_parameter(const ProcessGroup& group, const at::Tensor& parameter);

namespace detail {
/// Whether this rank holds only a slice of the parameter.
LOCKSTEP_API bool is_sliced(const at::Tensor& parameter);
/// Gives that slice its part of the whole value.
LOCKSTEP_API void write_slice(const at::Tensor& parameter, const at::Tensor& whole);
}  // namespace detail

/// Collective. Keeps a fully sharded model whole while the result lives, so that many forwards, as
/// in generation, gather nothing. If that would leave any rank with less than `spare_bytes` of free
/// memory, it does nothing and returns null. End it before the next step.
[[nodiscard]] LOCKSTEP_API Scope unshard(const ProcessGroup& group, const ModelView& model,
                                         int64_t spare_bytes = 0, Site = Site::current());

struct MatchedWeights {
  /// For nn::fill or DataParallelOptions. It reads a tensor when it is asked for.
  nn::Weights weights;
  /// The tensors of the head that the file does not supply.
  std::vector<std::string> replaced;
};

/// If the model's names are in the file only after a prefix, such as Lightning's `model.`, returns
/// the tensors under that prefix. Otherwise it returns the file as it is. Throws if two prefixes
/// fit equally well.
LOCKSTEP_API io::TensorFile strip_prefix(const ModelView& model, const io::TensorFile& file);

/// Pairs a file's tensors with a model's. Throws std::invalid_argument, listing the differences,
/// unless they agree in all names and shapes. Only the tensors whose names start with `head`, if
/// that is given, may be absent or have another first dimension. It calls `strip_prefix` first, and
/// logs one line that names whatever else the file holds.
LOCKSTEP_API MatchedWeights match_weights(const ModelView& model, const io::TensorFile& file,
                                          const std::string& head = {});

}  // namespace lockstep
