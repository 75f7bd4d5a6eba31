#pragma once

#include <lockstep/trainer/metric.h>
#include <lockstep/trainer/tasks/classify/datasets.h>
#include <lockstep/trainer/tasks/common/confusions.h>

namespace lockstep::trainer::classify {

/// What the model said of each sample of a dataset.
class Predictions {
 public:
  struct Sample {
    int64_t index;
    int64_t predicted;
    float probability;
    /// Of every class, if they are kept.
    std::vector<float> all;
  };

  void add(const std::vector<int64_t>& indices, const at::Tensor& logits, bool keeps_all = false);
  /// Collective. Every rank's, in the dataset's order.
  std::vector<Sample> gather(const ProcessGroup& group) const;

 private:
  std::vector<int64_t> indices_;
  /// On the device: rows of the likeliest class, its probability, and perhaps all probabilities.
  std::vector<at::Tensor> rows_;
};

/// predictions.csv. If the samples have all probabilities, it gets those and the true labels.
std::string predictions_table(const std::vector<Predictions::Sample>& samples,
                              const LabelledData& dataset, const std::vector<std::string>& classes);

/// Macro F1, the tables of the classes, and the worst mistakes.
class ConfusionMatrix final : public Metric {
 public:
  ConfusionMatrix(std::shared_ptr<const LabelledData> dataset, std::vector<std::string> classes)
      : dataset_(std::move(dataset)), classes_(std::move(classes)) {}

  void reset() override { predictions = {}; }
  Scores compute(const ProcessGroup& group) override;
  void report(Report& report) const override;

  Predictions predictions;

 private:
  struct Class {
    int64_t count = 0;
    int64_t predicted = 0;
    int64_t correct = 0;
  };

  void attach_classes(Report& report) const;
  void show_worst_mistakes(Report& report) const;

  std::shared_ptr<const LabelledData> dataset_;
  std::vector<std::string> classes_;
  std::vector<Predictions::Sample> samples_;
  Confusions pairs_;
  std::vector<Class> totals_;
};

}  // namespace lockstep::trainer::classify
