#pragma once

#include <lockstep/data/dataset.h>
#include <lockstep/lockstep.h>
#include <lockstep/trainer/config/config.h>
#include <lockstep/trainer/reports/outcomes.h>
#include <lockstep/trainer/trainer.h>

namespace lockstep::trainer {

enum class Command { train, eval, predict, check };

/// Means by name, such as "accuracy". Every rank adds to the same names, with zero rows too.
using Scores = std::map<std::string, Mean>;

/// A model, its data and its loss. Building one is not collective, and allocates no weights.
class Task {
 public:
  virtual ~Task() = default;

  /// The sum of the batch's losses. The model's mode says whether this is training.
  virtual at::Tensor loss_sum(const data::Batch& batch, uint64_t seed, Scores& scores) = 0;

  /// Collective. For whatever else has to go to the device, once the model has.
  virtual void place(const ProcessGroup& /*group*/, const DataParallelOptions& /*options*/) {}

  /// Collective. Writes the model as Python opens it.
  virtual void save(const ProcessGroup& group, const std::filesystem::path& folder,
                    int64_t step) = 0;
  virtual void checkpoint_model(Archive& archive) { archive.field("model", *model); }

  /// Collective. What the model has said in eval mode since the last call, if it is a classifier.
  virtual std::optional<Outcomes> take_outcomes(const ProcessGroup& /*group*/) { return {}; }

  /// What one micro-batch takes on that device, at the most. The model may be left there.
  virtual int64_t activation_bytes(int64_t rows, c10::Device device) = 0;
  /// The parameters of any frozen second model.
  virtual int64_t reference_bytes() const { return 0; }
  /// For `check`: what is in the data, beyond its size.
  virtual std::string describe_data() const { return {}; }

  std::shared_ptr<torch::nn::Module> model;
  nn::Weights weights;
  /// The step that the weights were saved at, if they say.
  int64_t weights_step = 0;
  std::unique_ptr<data::Dataset> train;
  std::unique_ptr<data::Dataset> val;
  /// What a count counts.
  std::string unit;
  /// Lines for the user, such as which files were ignored.
  std::vector<std::string> notes;
};

std::unique_ptr<Task> make_classify_task(const Config& config, Command command,
                                         const detail::ClassifierFactories& registered);
std::unique_ptr<Task> make_language_task(const Config& config, Command command);

inline at::ScalarType dtype_named(const std::string& name) {
  if (name == "fp16") return at::kHalf;
  return name == "bf16" ? at::kBFloat16 : at::kFloat;
}

/// Whether `eval` and `predict` take the weights that training left in `trained`, and not the
/// config's: they do if those are there, unless the command line names others.
inline bool uses_trained(const Config& config, Command command,
                         const std::filesystem::path& trained) {
  const auto origin = config.origins.find("model.weights");
  return (command == Command::eval || command == Command::predict) && exists(trained) &&
         (origin == config.origins.end() || origin->second != kCommandLine);
}

/// `first`, and `second` for the names that it lacks.
inline nn::Weights either(nn::Weights first, nn::Weights second) {
  return [first = std::move(first), second = std::move(second)](const std::string& name) {
    at::Tensor value = first ? first(name) : at::Tensor();
    return value.defined() || !second ? value : second(name);
  };
}

}  // namespace lockstep::trainer
