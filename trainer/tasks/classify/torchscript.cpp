// A classifier that was written in Python, from the TorchScript file in `model.weights`.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/import.h>

#include <lockstep/io/file.h>
#include <lockstep/nn/script_module.h>
#include <lockstep/trainer/tasks/classify/models.h>
#include <lockstep/trainer/tasks/classify/script_dropout.h>
#include <lockstep/trainer/tasks/common/batch_norm.h>

namespace lockstep::trainer::classify {
namespace {

// TorchScript's errors are long tracebacks, with the cause at one end.
std::string line_of(std::string_view text, bool last) {
  text = text.substr(0, text.find("\nException raised"));
  text.remove_prefix(std::min(text.size(), text.find_first_not_of('\n')));
  text = text.substr(0, text.find_last_not_of('\n') + 1);
  return std::string(last ? text.substr(text.rfind('\n') + 1) : text.substr(0, text.find('\n')));
}

torch::jit::Module load_script(Context& context) {
  const Config& config = context.config();
  if (!config.get<std::optional<std::filesystem::path>>("model.weights"))
    config.refuse("model.weights", "it is not set. Name the file that holds the scripted model.");
  const std::filesystem::path path = context.starting_weights();
  std::istringstream bytes(io::InputFile(path).read_all(UINT64_MAX));
  try {
    return torch::jit::load(bytes, at::kCPU);
  } catch (const std::exception& error) {
    config.refuse("model.weights",
                  fmt::format("{} cannot be loaded as TorchScript ({}). In Python, write it with "
                              "torch.jit.script(model).save(path).",
                              path.string(), line_of(error.what(), false)));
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

// Tries the script on a batch of that shape, and returns its number of logits.
int64_t count_logits(Context& context, nn::ScriptModule& model, std::vector<int64_t> shape) {
  const Config& config = context.config();
  const at::NoGradGuard no_grad;
  model->eval();
  shape.insert(shape.begin(), 2);
  at::Tensor logits;
  try {
    logits = model->forward(at::zeros(shape, context.dtype()));
  } catch (const std::exception& error) {
    config.refuse("model.weights", fmt::format("the script fails on a batch of {}: {}", shape,
                                               line_of(error.what(), true)));
  }
  if (logits.dim() != 2 || logits.size(0) != 2) {
    config.refuse("model.weights",
                  fmt::format("the script turns a batch of {} into {}, and not into [2, classes].",
                              shape, logits.sizes()));
  }
  return logits.size(1);
}

bool takes_zero_rows(const Context& context, nn::ScriptModule& model, std::vector<int64_t> shape) {
  const at::NoGradGuard no_grad;
  shape.insert(shape.begin(), 0);
  try {
    model->forward(at::zeros(shape, context.dtype()));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

class ScriptFactory final : public ModelFactory {
 public:
  bool reads_weights() const override { return true; }

  Model build(Context& context, const ClassifierShape& shape) override {
    const Config& config = context.config();
    nn::ScriptModule model(load_script(context));
    if (!model->script().find_method("forward") || model->parameters().empty())
      config.refuse(
          "model.weights",
          "this script has no forward or no parameters. Save it without torch.jit.freeze.");
    refuse_if_traced(config, model->script(), context.trains());
    if (context.trains()) draw_masks_by_sample(model->script());
    // An optimised script rounds differently after its first calls, so a resume would not be exact.
    nn::detail::run_unoptimized(model->script());
    for (const auto& [name, tensor] : nn::detail::state_dict(*model)) {
      if (tensor.is_floating_point()) tensor.set_data(tensor.detach().to(context.dtype()));
    }
    const int64_t classes = count_logits(context, model, shape.input);
    // Models from Python often fail on a share of no rows, or of one. Only synchronised BatchNorm
    // needs to see such a share as it is.
    const bool synced = exchanges_statistics(context, *model);
    const auto forward = [model, classes, synced](const at::Tensor& x) mutable {
      const bool trains = model->is_training();
      if (x.size(0) > 1 || (synced && trains)) return model->forward(x);
      if (x.size(0) == 0) return x.new_zeros({0, classes});
      return trains ? model->forward(at::cat({x, x})).narrow(0, 0, 1) : model->forward(x);
    };
    return {.module = model.ptr(),
            .forward = forward,
            .num_classes = classes,
            .takes_zero_rows = !synced || takes_zero_rows(context, model, shape.input)};
  }
};

}  // namespace

void register_torchscript(Trainer& trainer) {
  trainer.register_model<ScriptFactory>("torchscript");
}

}  // namespace lockstep::trainer::classify
