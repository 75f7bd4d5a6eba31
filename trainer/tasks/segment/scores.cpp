#include "scores.h"

#include <fmt/format.h>

#include <lockstep/data/csv.h>
#include <lockstep/trainer/tasks/common/confusions.h>
#include <lockstep/trainer/tasks/segment/pictures.h>
#include <lockstep/trainer/tasks/segment/preparation.h>

namespace lockstep::trainer::segment {
namespace {

constexpr size_t kExamplesAtEachEnd = 3;
constexpr Size kThumbnail{192, 192};

// By class. One that neither occurs nor is predicted gets NaN, and is left out of the means.
struct ClassScores {
  explicit ClassScores(const at::Tensor& counts) {
    const at::Tensor right = counts.diagonal().to(at::kDouble);
    const at::Tensor both = counts.sum(0) + counts.sum(1);
    iou = right / (both - right);
    dice = 2 * right / both;
    accuracy = right / counts.sum(1);
  }

  at::Tensor iou;
  at::Tensor dice;
  at::Tensor accuracy;
};

Confusions confusions_in(const at::Tensor& counts) {
  const auto cells = counts.accessor<int64_t, 2>();
  Confusions confusions;
  for (int64_t label = 0; label < cells.size(0); ++label) {
    for (int64_t said = 0; said < cells.size(1); ++said) {
      if (cells[label][said] > 0) confusions[{label, said}] = cells[label][said];
    }
  }
  return confusions;
}

}  // namespace

void PixelScores::reset() {
  counts_ = at::zeros({std::ssize(classes_), std::ssize(classes_)}, at::kLong);
  examples_.clear();
}

void PixelScores::add(int64_t index, const at::Tensor& labels, const at::Tensor& predicted) {
  const at::Tensor counts = at::zeros_like(counts_);
  auto* const cells = counts.data_ptr<int64_t>();
  const int16_t* const truth = labels.data_ptr<int16_t>();
  const int16_t* const said = predicted.data_ptr<int16_t>();
  for (int64_t at = 0, pixels = labels.numel(); at < pixels; ++at) {
    if (truth[at] != kIgnored) ++cells[(truth[at] * std::ssize(classes_)) + said[at]];
  }
  counts_ += counts;
  const auto miou = ClassScores(counts).iou.nanmean().item<double>();
  if (std::isnan(miou)) return;
  examples_.push_back({miou, index, resize_labels(predicted, kThumbnail, kThumbnail.whole())});
  keep_extremes();
}

void PixelScores::keep_extremes() {
  std::ranges::sort(examples_, {},
                    [](const Example& each) { return std::pair(-each.miou, each.index); });
  if (examples_.size() > 2 * kExamplesAtEachEnd)
    examples_.erase(examples_.begin() + kExamplesAtEachEnd, examples_.end() - kExamplesAtEachEnd);
}

void PixelScores::gather_examples(const ProcessGroup& group) {
  std::vector<at::Tensor> rows{at::empty({0, 2 + kThumbnail.pixels()}, at::kDouble)};
  for (const auto& [miou, index, predicted] : std::exchange(examples_, {})) {
    const at::Tensor heading = at::tensor({miou, static_cast<double>(index)}, at::kDouble);
    rows.push_back(at::cat({heading, predicted.flatten()}).unsqueeze(0));
  }
  for (const at::Tensor& row :
       at::cat(group.all_gather(at::cat(rows).to(group.device()))).cpu().unbind()) {
    examples_.push_back(
        {row[0].item<double>(), row[1].item<int64_t>(),
         row.slice(0, 2).to(at::kShort).view({kThumbnail.height, kThumbnail.width})});
  }
  keep_extremes();
}

Scores PixelScores::compute(const ProcessGroup& group) {
  const at::Tensor all = counts_.to(group.device());
  group.all_reduce(all);
  counts_ = all.cpu();
  gather_examples(group);
  const ClassScores scores(counts_);
  Scores result{{"miou", scores.iou.nanmean().item<double>()},
                {"dice", scores.dice.nanmean().item<double>()},
                {"pixel_accuracy", counts_.trace().item<double>() / counts_.sum().item<double>()}};
  if (classes_.size() == 2) {
    result.emplace_back("foreground_iou", scores.iou[1].item<double>());
    result.emplace_back("foreground_dice", scores.dice[1].item<double>());
  }
  return result;
}

void PixelScores::show_classes(Report& report) const {
  const ClassScores scores(counts_);
  std::vector<std::vector<std::string>> rows{{"class", "pixels", "iou", "dice", "accuracy"}};
  for (int64_t label = 0; label < std::ssize(classes_); ++label) {
    const at::Tensor counts = counts_[label];
    auto& row = rows.emplace_back(
        std::vector{classes_[label], std::to_string(counts.sum().item<int64_t>())});
    for (const at::Tensor& score : {scores.iou, scores.dice, scores.accuracy}) {
      const auto value = score[label].item<double>();
      row.push_back(std::isnan(value) ? "" : fmt::format("{:.6f}", value));
    }
  }
  std::string table;
  for (const auto& row : rows) table += data::csv_line(row);
  report.attach("per_class.csv", table);
  report.heading("The classes");
  report.table(rows);
}

void PixelScores::show(Report& report, const Example& example) const {
  try {
    const Scene scene = scenes_->open(example.index);
    const Size size = at_most(scene.size, kThumbnail.width);
    report.pictures({{picture_of(scene, scenes_->dates(), size), scenes_->name_of(example.index)},
                     {picture_of(scene.labels, size), "truth"},
                     {picture_of(example.predicted, size),
                      fmt::format("prediction, mIoU {:.3f}", example.miou)}});
  } catch (const std::invalid_argument& error) {
    report.paragraph(error.what());
  }
}

void PixelScores::report(Report& report) const {
  show_classes(report);
  report_confusions(report, classes_, confusions_in(counts_), "pixels");
  const size_t best = (examples_.size() + 1) / 2;
  for (size_t place = 0; place < examples_.size(); ++place) {
    if (place == 0) report.heading("The best images");
    if (place == best) report.heading("The worst images");
    show(report, examples_[place < best ? place : examples_.size() - 1 - (place - best)]);
  }
}

}  // namespace lockstep::trainer::segment
