#include "tokens.h"

#include <numeric>

#include <fmt/format.h>

#include <lockstep/data/images.h>

namespace lockstep::trainer::language {

Tokens::Tokens(Rows rows, std::optional<models::VisionOptions> vision,
               std::optional<int64_t> pack_length)
    : rows_(std::move(rows)), vision_(std::move(vision)) {
  if (pack_length) {
    pack(*pack_length);
  } else {
    starts_.resize(rows_.measured.size() + 1);
    std::iota(starts_.begin(), starts_.end(), 0);
  }
  for (int64_t index = 0; index < size(); ++index) {
    int64_t length = 0;
    int64_t of_images = 0;
    for (const MeasuredRow& row : rows_of(index)) {
      length += row.length;
      of_images += row.of_images;
    }
    longest_ = std::max(longest_, length);
    most_of_images_ = std::max(most_of_images_, of_images);
  }
}

// Best fit, from the longest row down. No row is split.
void Tokens::pack(int64_t length) {
  std::ranges::stable_sort(rows_.measured, std::greater(), &MeasuredRow::length);
  std::vector<std::vector<MeasuredRow>> samples;
  std::multimap<int64_t, size_t> by_room;
  for (const MeasuredRow& row : std::exchange(rows_.measured, {})) {
    auto best = by_room.lower_bound(row.length);
    if (best == by_room.end()) {
      best = by_room.emplace(length, samples.size());
      samples.emplace_back();
    }
    const auto [room, sample] = *best;
    samples[sample].push_back(row);
    by_room.erase(best);
    by_room.emplace(room - row.length, sample);
  }
  starts_ = {0};
  for (const std::vector<MeasuredRow>& sample : samples) {
    std::ranges::copy(sample, std::back_inserter(rows_.measured));
    starts_.push_back(rows_.measured.size());
  }
}

std::span<const MeasuredRow> Tokens::rows_of(int64_t index) const {
  return std::span(rows_.measured).subspan(starts_[index], starts_[index + 1] - starts_[index]);
}

std::string Tokens::name_of(int64_t index) const {
  return fmt::format("{}:{}", rows_.source.string(), rows_of(index).front().place.line);
}

Row Tokens::read(const MeasuredRow& measured) const {
  Row row = rows_.read(measured.place);
  for (TokenRun& side : row.sides) {
    if (!measured.cut_to || std::ssize(side.tokens) <= *measured.cut_to) continue;
    side.tokens.resize(*measured.cut_to);
    side.labels.resize(*measured.cut_to);
  }
  return row;
}

std::vector<at::Tensor> Tokens::images_of(const Row& row) const {
  std::vector<at::Tensor> images;
  try {
    for (const std::filesystem::path& path : row.images)
      images.push_back(models::resize_image(data::read_image(path), *vision_));
  } catch (const std::invalid_argument& error) {
    refuse_row(rows_.source, row.line, error.what());
  }
  return images;
}

data::Batch Tokens::load(const data::Request& request) const {
  data::Batch loaded;
  std::vector<std::pair<Row, std::vector<at::Tensor>>> rows;
  for (const int64_t index : request.indices) {
    const size_t before = rows.size();
    try {
      for (const MeasuredRow& measured : rows_of(index)) {
        auto& [row, images] = rows.emplace_back(read(measured), std::vector<at::Tensor>());
        images = images_of(row);
      }
      loaded.indices.push_back(index);
    } catch (const std::invalid_argument& error) {
      rows.resize(before);
      loaded.unreadable.emplace_back(error.what());
    }
  }

  models::Sequences sequences;
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (size_t side = 0; !rows.empty() && side < rows[0].first.sides.size(); ++side) {
    for (const auto& [row, images] : rows) {
      const TokenRun& run = row.sides[side];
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
  batch.indices = std::move(loaded.indices);
  batch.unreadable = std::move(loaded.unreadable);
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
