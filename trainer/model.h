#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/module.h>
#include <lockstep/trainer/context.h>
#include <lockstep/trainer/trainer.h>

namespace lockstep::trainer {

struct Model {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> forward;
  /// Starts the names of the tensors that starting weights may lack, or have for other classes.
  std::string head = {};
  /// Its initial values, if it was built without storage.
  nn::Weights weights = {};
  /// Gives a file's tensors the names that this model has for them.
  std::function<io::TensorFile(io::TensorFile)> rename = {};
  /// Set it if the model has its own number of classes, whatever it was asked for.
  std::optional<int64_t> num_classes = {};
  /// For a segmenter with auxiliary heads, in training: the result of `forward`, and then theirs.
  std::function<std::vector<at::Tensor>(const at::Tensor&)> forward_with_auxiliary = {};
  /// For a classifier. If it is false, a job in which a rank would get no samples is refused.
  bool takes_zero_rows = true;
};

/// A choice for `model.name`, with config keys of its own.
class LOCKSTEP_API ModelFactory {
 public:
  virtual ~ModelFactory() = default;

  virtual void declare(Keys& /*keys*/) {}
  /// It may be called more than once.
  virtual Model build(Context& context, const ClassifierShape& shape) = 0;
  /// Whether `build` reads `model.weights` itself, which then is no state dict.
  virtual bool reads_weights() const { return false; }
};

}  // namespace lockstep::trainer
