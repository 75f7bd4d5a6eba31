#include "tokens.h"

#include <numeric>

#include <fmt/format.h>

#include <lockstep/data/images.h>

namespace lockstep::trainer::language {

int64_t MeasuredRow::length() const {
  return of_images + std::max(std::ssize(sides.front().tokens), std::ssize(sides.back().tokens));
}

Tokens::Tokens(std::vector<MeasuredRow> rows, std::filesystem::path source,
               std::optional<models::VisionOptions> vision, uint64_t checksum,
               std::optional<int64_t> pack_length)
    : rows_(std::move(rows)),
      source_(std::move(source)),
      vision_(std::move(vision)),
      checksum_(checksum) {
  for (size_t index = 0; index < rows_.size() && !pack_length; ++index) samples_.push_back({index});
  if (pack_length) pack(*pack_length);
  for (const std::vector<size_t>& sample : samples_) {
    int64_t length = 0;
    int64_t of_images = 0;
    for (const size_t index : sample) {
      length += rows_[index].length();
      of_images += rows_[index].of_images + std::ssize(rows_[index].images);
    }
    longest_ = std::max(longest_, length);
    most_of_images_ = std::max(most_of_images_, of_images);
  }
  has_images_ = most_of_images_ > 0;
}

// Best fit, from the longest row down. No row is split.
void Tokens::pack(int64_t length) {
  std::vector<size_t> order(rows_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t index) { return rows_[index].length(); });
  std::multimap<int64_t, size_t> by_room;
  for (const size_t index : order) {
    auto best = by_room.lower_bound(rows_[index].length());
    if (best == by_room.end()) {
      best = by_room.emplace(length, samples_.size());
      samples_.emplace_back();
    }
    const auto [room, sample] = *best;
    samples_[sample].push_back(index);
    by_room.erase(best);
    by_room.emplace(room - rows_[index].length(), sample);
  }
}

std::string Tokens::name_of(int64_t index) const {
  return fmt::format("{}:{}", source_.string(), row(index).line);
}

std::vector<at::Tensor> Tokens::images_of(const Row& row) const {
  std::vector<at::Tensor> images;
  try {
    for (const std::filesystem::path& path : row.images)
      images.push_back(models::resize_image(data::read_image(path), *vision_));
  } catch (const std::invalid_argument& error) {
    refuse_row(source_, row.line, error.what());
  }
  return images;
}

data::Batch Tokens::load(const data::Request& request) const {
  data::Batch read;
  std::vector<std::pair<const Row*, std::vector<at::Tensor>>> rows;
  for (const int64_t index : request.indices) {
    const size_t before = rows.size();
    try {
      for (const size_t place : samples_[index])
        rows.emplace_back(&rows_[place], images_of(rows_[place]));
      read.indices.push_back(index);
    } catch (const std::invalid_argument& error) {
      rows.resize(before);
      read.unreadable.emplace_back(error.what());
    }
  }

  models::Sequences sequences;
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (size_t side = 0; side < rows_[0].sides.size(); ++side) {
    for (const auto& [row, images] : rows) {
      const TokenRun& run = row->sides[side];
      const size_t begin = tokens.size();
      auto image = images.begin();
      for (size_t at = 0; at < run.tokens.size(); ++at) {
        int64_t copies = 1;
        if (vision_ && run.tokens[at] == vision_->image_token) {
          const int64_t cell = vision_->patch * vision_->merge;
          copies = sequences.images.emplace_back(*image++)[0].numel() / (cell * cell);
        }
        tokens.insert(tokens.end(), copies, run.tokens[at]);
        labels.insert(labels.end(), copies, at == 0 ? kIgnored : run.labels[at]);
      }
      sequences.lengths.push_back(static_cast<int64_t>(tokens.size() - begin));
    }
  }
  sequences.tokens = at::tensor(tokens, at::kLong);
  data::Batch batch = batch_of(sequences, at::tensor(labels, at::kLong));
  batch.indices = std::move(read.indices);
  batch.unreadable = std::move(read.unreadable);
  return batch;
}

data::Batch batch_of(const models::Sequences& sequences, const at::Tensor& labels) {
  data::Batch batch{{{"tokens", sequences.tokens},
                     {"labels", labels},
                     {"lengths", at::tensor(sequences.lengths, at::kLong)}}};
  for (size_t index = 0; index < sequences.images.size(); ++index)
    batch.tensors.emplace(fmt::format("image/{}", index), sequences.images[index]);
  for (const auto& [name, tensor] : batch.tensors) batch.on_host.insert(name);
  return batch;
}

models::Sequences sequences_of(const data::Batch& batch) {
  const at::Tensor& lengths = batch["lengths"];
  models::Sequences sequences{
      batch["tokens"],
      {lengths.data_ptr<int64_t>(), lengths.data_ptr<int64_t>() + lengths.numel()}};
  while (true) {
    const auto image = batch.tensors.find(fmt::format("image/{}", sequences.images.size()));
    if (image == batch.tensors.end()) return sequences;
    sequences.images.push_back(image->second);
  }
}

}  // namespace lockstep::trainer::language
