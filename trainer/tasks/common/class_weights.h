#pragma once

#include <ATen/ATen.h>

#include <lockstep/trainer/config.h>

namespace lockstep::trainer {

/// `train.class_weights`, which is a list, a map from class names, or the word `balanced`.
class ClassWeights {
 public:
  void declare(Keys& keys);

  /// `count` says how often each class occurs in training. Only `balanced` calls it.
  void resolve(const Config& config, const std::vector<std::string>& classes,
               const std::function<std::vector<int64_t>()>& count);

  /// One for each class, or none if the key is unset.
  const std::vector<double>& values() const { return values_; }
  /// The same, for a loss on these logits. It is undefined if the key is unset.
  const at::Tensor& beside(const at::Tensor& logits);

 private:
  std::optional<std::string> rule_;
  NumberMap by_name_;
  std::vector<double> values_;
  at::Tensor on_device_;
};

}  // namespace lockstep::trainer
