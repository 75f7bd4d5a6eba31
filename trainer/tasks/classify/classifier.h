#pragma once

#include <lockstep/trainer/model.h>
#include <lockstep/trainer/tasks/classify/class_data.h>
#include <lockstep/trainer/tasks/common/graphs_key.h>
#include <lockstep/trainer/tasks/common/head.h>

namespace lockstep::trainer::classify {

/// Fits the model that the config names to the data and to the weights.
class Classifier {
 public:
  void declare(Keys& keys);

  /// First of all. It returns the names of the classes that the weights were made for, if they say.
  std::vector<std::string> open_weights(Context& context);
  /// Once the data is open. It clears the data's class names if they cannot be the model's.
  void build(Context& context, ClassData& data);

  /// Logits in fp32.
  at::Tensor operator()(const Context& context, const at::Tensor& input) const;

  int64_t num_classes() const { return shape_.num_classes; }
  const Model& model() const { return model_; }

 private:
  void adapt_file(Context& context);
  void count_classes(const Context& context, ClassData& data, std::optional<int64_t> of_model);

  std::optional<int64_t> configured_classes_;
  std::optional<io::TensorFile> file_;
  std::vector<std::string> stored_classes_;
  Head head_;
  ClassifierShape shape_;
  Model model_;
  GraphsKey graphs_;
};

}  // namespace lockstep::trainer::classify
