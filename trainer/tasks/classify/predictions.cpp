#include "predictions.h"

#include <ranges>

#include <fmt/format.h>

#include <lockstep/data/csv.h>

namespace lockstep::trainer::classify {
namespace {

constexpr size_t kMistakesShown = 12;

std::string six_digits(double value) { return fmt::format("{:.6f}", value); }

}  // namespace

void Predictions::add(const std::vector<int64_t>& indices, const at::Tensor& logits,
                      bool keeps_all) {
  indices_.insert(indices_.end(), indices.begin(), indices.end());
  const at::Tensor all = logits.softmax(1);
  const auto [probability, predicted] = all.max(1, /*keepdim=*/true);
  rows_.push_back(
      at::cat({predicted.to(at::kFloat), probability, keeps_all ? all : all.slice(1, 0, 0)}, 1));
}

std::vector<Predictions::Sample> Predictions::gather(const ProcessGroup& group) const {
  const at::Tensor rows = at::cat(group.all_gather(at::cat(rows_))).cpu().contiguous();
  const at::Tensor own = at::tensor(indices_, at::kLong).to(group.device());
  const at::Tensor indices = at::cat(group.all_gather(own)).cpu();
  std::vector<Sample> samples;
  for (int64_t row = 0; row < rows.size(0); ++row) {
    const float* const values = rows.data_ptr<float>() + (row * rows.size(1));
    samples.push_back({indices.data_ptr<int64_t>()[row],
                       static_cast<int64_t>(values[0]),
                       values[1],
                       {values + 2, values + rows.size(1)}});
  }
  std::ranges::sort(samples, {}, &Sample::index);
  return samples;
}

std::string predictions_table(const std::vector<Predictions::Sample>& samples,
                              const LabelledData& dataset,
                              const std::vector<std::string>& classes) {
  const bool detailed = !samples.empty() && !samples[0].all.empty();
  std::vector<std::string> cells{"file", "class", "probability"};
  if (detailed) {
    cells.emplace_back("label");
    for (const std::string& name : classes) cells.push_back("p_" + name);
  }
  std::string text = data::csv_line(cells);
  for (const auto& [index, predicted, probability, all] : samples) {
    cells = {dataset.name_of(index), classes[predicted], six_digits(probability)};
    if (detailed) cells.push_back(dataset.label_of(index));
    for (const float each : all) cells.push_back(six_digits(each));
    text += data::csv_line(cells);
  }
  return text;
}

// As in scikit-learn, the mean is over the classes that occur or are predicted.
Scores ConfusionMatrix::compute(const ProcessGroup& group) {
  samples_ = predictions.gather(group);
  pairs_.clear();
  totals_.assign(classes_.size(), {});
  for (const Predictions::Sample& sample : samples_) {
    const int64_t label = dataset_->labels[sample.index];
    ++pairs_[{label, sample.predicted}];
    ++totals_[label].count;
    ++totals_[sample.predicted].predicted;
    if (label == sample.predicted) ++totals_[label].correct;
  }
  double sum = 0;
  double present = 0;
  for (const auto& [count, predicted, correct] : totals_) {
    if (count + predicted == 0) continue;
    sum += 2 * static_cast<double>(correct) / static_cast<double>(count + predicted);
    ++present;
  }
  return {{"macro_f1", sum / present}};
}

void ConfusionMatrix::report(Report& report) const {
  attach_classes(report);
  report_confusions(report, classes_, pairs_, "samples");
  show_worst_mistakes(report);
}

void ConfusionMatrix::attach_classes(Report& report) const {
  std::string text = "class,count,correct,accuracy\n";
  for (size_t label = 0; label < classes_.size(); ++label) {
    const auto [count, predicted, correct] = totals_[label];
    text += data::csv_line(
        {classes_[label], std::to_string(count), std::to_string(correct),
         count > 0 ? six_digits(static_cast<double>(correct) / static_cast<double>(count)) : ""});
  }
  report.attach("per_class.csv", text);
}

void ConfusionMatrix::show_worst_mistakes(Report& report) const {
  std::vector<const Predictions::Sample*> mistakes;
  for (const Predictions::Sample& sample : samples_) {
    if (sample.predicted != dataset_->labels[sample.index] && !std::isnan(sample.probability))
      mistakes.push_back(&sample);
  }
  std::ranges::stable_sort(mistakes, std::greater(), &Predictions::Sample::probability);
  std::vector<Picture> pictures;
  for (const Predictions::Sample* sample : std::views::take(mistakes, kMistakesShown)) {
    const at::Tensor image = dataset_->picture_of(sample->index);
    if (!image.defined()) continue;
    pictures.push_back(
        {image,
         fmt::format("{}: {}, taken for {} at {:.0f}%",
                     std::filesystem::path(dataset_->name_of(sample->index)).filename().string(),
                     classes_[dataset_->labels[sample->index]], classes_[sample->predicted],
                     100 * sample->probability)});
  }
  if (pictures.empty()) return;
  report.heading("The worst mistakes");
  report.paragraph("These are the wrong predictions of which the model was surest.");
  report.pictures(pictures);
}

}  // namespace lockstep::trainer::classify
