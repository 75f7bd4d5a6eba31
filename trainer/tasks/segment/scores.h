#pragma once

#include <lockstep/trainer/metric.h>
#include <lockstep/trainer/tasks/segment/scenes.h>

namespace lockstep::trainer::segment {

/// IoU, Dice and pixel accuracy from one confusion matrix, and the best and the worst scenes.
class PixelScores final : public Metric {
 public:
  PixelScores(std::shared_ptr<const Scenes> scenes, std::vector<std::string> classes)
      : scenes_(std::move(scenes)), classes_(std::move(classes)) {}

  /// Counts a scene. Both are int16 [height, width] on the host.
  void add(int64_t index, const at::Tensor& labels, const at::Tensor& predicted);

  void reset() override;
  Scores compute(const ProcessGroup& group) override;
  void report(Report& report) const override;

 private:
  struct Example {
    double miou;
    int64_t index;
    /// The prediction, as a small square.
    at::Tensor predicted;
  };

  void keep_extremes();
  void gather_examples(const ProcessGroup& group);
  void show_classes(Report& report) const;
  void show(Report& report, const Example& example) const;

  std::shared_ptr<const Scenes> scenes_;
  std::vector<std::string> classes_;
  /// [classes, classes] on the host, with a row for each true class.
  at::Tensor counts_;
  /// The best first.
  std::vector<Example> examples_;
};

}  // namespace lockstep::trainer::segment
