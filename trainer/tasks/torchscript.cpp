#include "torchscript.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/import.h>

namespace lockstep::trainer {
namespace {

// TorchScript's errors are long tracebacks, with the cause at one end.
std::string line_of(std::string_view text, bool last) {
  text = text.substr(0, text.find("\nException raised"));
  text.remove_prefix(std::min(text.size(), text.find_first_not_of('\n')));
  text = text.substr(0, text.find_last_not_of('\n') + 1);
  return std::string(last ? text.substr(text.rfind('\n') + 1) : text.substr(0, text.find('\n')));
}

torch::jit::Module load_script(const Config& config) {
  if (config.model.weights.empty()) {
    config.refuse("model.weights", "it is not set. Name the file that holds the scripted model.");
  }
  try {
    return torch::jit::load(config.model.weights.string(), at::kCPU);
  } catch (const std::exception& error) {
    config.refuse("model.weights",
                  fmt::format("{} cannot be loaded as TorchScript ({}). In Python, write it with "
                              "torch.jit.script(model).save(path).",
                              config.model.weights.string(), line_of(error.what(), false)));
  }
}

void refuse_if_traced(const Config& config, const torch::jit::Module& script, bool trains) {
  const auto traced = nn::detail::find_traced_layer(script);
  if (!traced || !(trains || traced->is_training)) return;
  config.refuse(
      "model.weights",
      fmt::format("this model was traced, which fixed {} in {} mode, so {} would be wrong. "
                  "Export it with torch.jit.script, which keeps train() and eval(), and pass "
                  "self.training to any such call.",
                  traced->description, traced->is_training ? "training" : "eval",
                  traced->is_training ? "evaluation" : "training"));
}

}  // namespace

ScriptedClassifier::ScriptedClassifier(const Config& config, bool trains,
                                       std::vector<int64_t> sample_shape)
    : config_(config), model_(load_script(config)) {
  if (!model_->script().find_method("forward") || model_->parameters().empty()) {
    config.refuse("model.weights",
                  "this script has no forward or no parameters. Save it without torch.jit.freeze.");
  }
  refuse_if_traced(config, model_->script(), trains);
  // An optimised script rounds differently after its first calls, so a resume would not be exact.
  nn::detail::run_unoptimized(model_->script());
  const at::ScalarType dtype = dtype_named(config.model.dtype);
  for (const auto& [name, tensor] : nn::detail::state_of(*model_)) {
    if (tensor.is_floating_point()) tensor.set_data(tensor.detach().to(dtype));
  }

  const at::NoGradGuard no_grad;
  model_->eval();
  sample_shape.insert(sample_shape.begin(), 2);
  at::Tensor logits;
  try {
    logits = model_->forward(at::zeros(sample_shape, dtype));
  } catch (const std::exception& error) {
    config.refuse("model.weights", fmt::format("the script fails on a batch of {}: {}",
                                               sample_shape, line_of(error.what(), true)));
  }
  if (logits.dim() != 2 || logits.size(0) != 2) {
    config.refuse("model.weights",
                  fmt::format("the script turns a batch of {} into {}, and not into [2, classes].",
                              sample_shape, logits.sizes()));
  }
  num_classes_ = logits.size(1);
  if (trains && config.model.sync_batch_norm) {
    sample_shape[0] = 0;
    try {
      model_->forward(at::zeros(sample_shape, dtype));
    } catch (const std::exception& error) {
      note_ = fmt::format(
          "The script fails on zero rows ({}). With model.sync_batch_norm, a batch of fewer "
          "samples "
          "than ranks will stop the run. Write flatten(1) in place of view(rows, -1), or set "
          "train.drop_last.",
          line_of(error.what(), true));
    }
  }
  model_->train();
}

detail::Classifier ScriptedClassifier::classifier() const {
  // Models from Python often fail on a share of no rows, or of one. Only synchronised BatchNorm
  // needs to see such a share as it is.
  const auto forward = [model = model_, classes = num_classes_,
                        synced = config_.model.sync_batch_norm](const at::Tensor& x) mutable {
    const bool trains = model->is_training();
    if (x.size(0) > 1 || (synced && trains)) return model->forward(x);
    if (x.size(0) == 0) return x.new_zeros({0, classes});
    return trains ? model->forward(at::cat({x, x})).narrow(0, 0, 1) : model->forward(x);
  };
  return {model_.ptr(), forward, ""};
}

}  // namespace lockstep::trainer
