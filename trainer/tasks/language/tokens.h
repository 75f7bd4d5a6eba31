#pragma once

#include <span>

#include <lockstep/data/dataset.h>
#include <lockstep/models/causal_lm.h>
#include <lockstep/trainer/tasks/language/rows.h>

namespace lockstep::trainer::language {

/// What a rank keeps of a row.
struct MeasuredRow {
  RowPlace place;
  /// The tokens of its longer side, once it is cut and its images are expanded.
  int64_t length = 0;
  /// How many of them stand for images.
  int64_t of_images = 0;
  /// How many of its own tokens stay, if it is cut.
  std::optional<int32_t> cut_to = {};
};

/// The rows of one file.
struct Rows {
  std::vector<MeasuredRow> measured;
  /// Gives a row whole. Any thread may call it.
  std::function<Row(const RowPlace&)> read;
  /// The user's file, and its checksum.
  std::filesystem::path source;
  uint64_t checksum = 0;
};

/// Rows as the trainer loads them. All of a batch stays on the host, and `sequences_of` reads it.
class Tokens final : public data::Dataset {
 public:
  /// A sample is one row. With `pack_length` it is as many as fit into that.
  Tokens(Rows rows, std::optional<models::VisionOptions> vision,
         std::optional<int64_t> pack_length = {});

  int64_t size() const override { return std::ssize(starts_) - 1; }
  /// For pairs, the chosen sides come first and then the rejected ones.
  data::Batch load(const data::Request& request) const override;
  std::string name_of(int64_t index) const override;
  uint64_t fingerprint() const override { return rows_.checksum; }
  bool needs_decoding() const override { return most_of_images_ > 0; }

  /// Reads a sample's first row.
  Row row(int64_t index) const { return read(rows_of(index).front()); }
  /// What is known of a sample's rows without reading them.
  std::span<const MeasuredRow> rows_of(int64_t index) const;
  /// The most tokens that a sample has, and the most of those that stand for images.
  int64_t longest() const { return longest_; }
  int64_t most_of_images() const { return most_of_images_; }

 private:
  void pack(int64_t length);
  Row read(const MeasuredRow& measured) const;
  std::vector<at::Tensor> images_of(const Row& row) const;

  /// They are in the order of the samples.
  Rows rows_;
  std::optional<models::VisionOptions> vision_;
  /// Each sample's first row, and then the number of rows.
  std::vector<size_t> starts_;
  int64_t longest_ = 0;
  int64_t most_of_images_ = 0;
};

/// A batch of those sequences and their labels, and back.
data::Batch batch_of(const models::Sequences& sequences, const at::Tensor& labels);
models::Sequences sequences_of(const data::Batch& batch);

}  // namespace lockstep::trainer::language
