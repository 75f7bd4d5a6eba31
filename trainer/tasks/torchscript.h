#pragma once

#include <lockstep/trainer/tasks/task.h>

namespace lockstep::trainer {

/// A classifier that was written in Python, from the TorchScript file in `model.weights`.
class ScriptedClassifier {
 public:
  /// Loads it, and tries it on a sample of that shape. Refuses a traced model that would be wrong
  /// for the command.
  ScriptedClassifier(const Config& config, bool trains, std::vector<int64_t> sample_shape);

  /// The number of its logits.
  int64_t num_classes() const { return num_classes_; }
  /// What the user should know of it, if anything.
  const std::string& note() const { return note_; }
  detail::Classifier classifier() const;

 private:
  const Config& config_;
  nn::ScriptModule model_;
  int64_t num_classes_ = 0;
  std::string note_;
};

}  // namespace lockstep::trainer
