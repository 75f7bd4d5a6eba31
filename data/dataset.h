#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::data {

/// Which samples to load. Their augmentation depends on the seed, the epoch and the index alone.
struct Request {
  std::vector<int64_t> indices;
  uint64_t seed = 0;
  int64_t epoch = 0;
  bool pinned = false;
};

struct Batch {
  at::Tensor input;
  at::Tensor labels;
  /// What a loss over this batch is the sum of: samples, predicted tokens or pairs.
  int64_t count = 0;
  /// The samples that were loaded, and what is wrong with each of the others.
  std::vector<int64_t> indices = {};
  std::vector<std::string> unreadable = {};
  /// The host picks rows by the labels, which it could not do on a GPU without waiting for it.
  bool labels_stay_on_host = false;
};

/// Samples by index. It knows no ranks. Bad files throw std::invalid_argument, with their path.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// From any number of threads at once. No indices give a batch of zero rows.
  virtual Batch load(const Request& request) const = 0;
  /// Differs if two hosts hold different data.
  virtual uint64_t fingerprint() const = 0;
};

/// Samples of one shape, each with a class.
class Classified : public Dataset {
 public:
  int64_t size() const final { return std::ssize(labels); }
  /// What a report calls a sample: its file, or else its number.
  virtual std::string name_of(int64_t index) const { return std::to_string(index); }

  std::vector<int64_t> sample_shape;
  /// -1 where the class is not known.
  std::vector<int64_t> labels;

 protected:
  /// A batch with its labels, and room for its inputs.
  Batch empty_batch(const Request& request) const;
};

/// An MNIST-style images file, gzipped or not, with its labels file beside it. Pixels go from 0
/// to 1.
std::unique_ptr<Classified> open_idx(const std::filesystem::path& images);

/// A safetensors file with `input` and `labels`. Rows are read when they are needed.
std::unique_ptr<Classified> open_tensors(const std::filesystem::path& path);

struct TokenLimits {
  int64_t vocabulary;
  int64_t positions;
};

/// JSON lines of `input_ids` and unshifted `labels`. A batch is padded on the right, with label
/// -100.
std::unique_ptr<Dataset> open_sft(const std::filesystem::path& path, TokenLimits limits);

/// JSON lines of `prompt_ids`, `chosen_ids` and `rejected_ids`. A batch has the chosen rows, then
/// the rejected ones, labelled where they answer the prompt.
std::unique_ptr<Dataset> open_dpo(const std::filesystem::path& path, TokenLimits limits);

/// The tokens of the longest row.
int64_t longest_row(const Dataset& tokens);

}  // namespace lockstep::data
