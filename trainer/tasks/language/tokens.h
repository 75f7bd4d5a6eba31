#pragma once

#include <lockstep/data/dataset.h>
#include <lockstep/models/causal_lm.h>
#include <lockstep/trainer/tasks/language/rows.h>

namespace lockstep::trainer::language {

/// A row whose length is known.
struct MeasuredRow : Row {
  /// The tokens that its images add, beyond one each.
  int64_t of_images = 0;

  /// Of its longer side.
  int64_t length() const;
};

/// Rows as the trainer loads them. All of a batch stays on the host, and `sequences_of` reads it.
class Tokens final : public data::Dataset {
 public:
  /// A sample is one row. With `pack_length` it is as many as fit into that.
  Tokens(std::vector<MeasuredRow> rows, std::filesystem::path source,
         std::optional<models::VisionOptions> vision, uint64_t checksum,
         std::optional<int64_t> pack_length = {});

  int64_t size() const override { return std::ssize(samples_); }
  /// For pairs, the chosen sides come first and then the rejected ones.
  data::Batch load(const data::Request& request) const override;
  std::string name_of(int64_t index) const override;
  uint64_t fingerprint() const override { return checksum_; }
  bool needs_decoding() const override { return has_images_; }

  /// A sample's first row.
  const MeasuredRow& row(int64_t index) const { return rows_[samples_[index][0]]; }
  /// The most tokens that a sample has, and the most of those that stand for images.
  int64_t longest() const { return longest_; }
  int64_t most_of_images() const { return most_of_images_; }

 private:
  void pack(int64_t length);
  std::vector<at::Tensor> images_of(const Row& row) const;

  std::vector<MeasuredRow> rows_;
  std::filesystem::path source_;
  std::optional<models::VisionOptions> vision_;
  uint64_t checksum_;
  std::vector<std::vector<size_t>> samples_;
  bool has_images_ = false;
  int64_t longest_ = 0;
  int64_t most_of_images_ = 0;
};

/// A batch of those sequences and their labels, and back.
data::Batch batch_of(const models::Sequences& sequences, const at::Tensor& labels);
models::Sequences sequences_of(const data::Batch& batch);

}  // namespace lockstep::trainer::language
