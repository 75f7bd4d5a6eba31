#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/config.h>

namespace lockstep::trainer {

class ModelFactory;

enum class Command { train, eval, predict, check, generate, merge };

/// What a task or a model is told of its job. lockstep implements it. It may be kept for later
/// calls, but not for a destructor.
class Context {
 public:
  virtual ~Context() = default;

  virtual const Config& config() const = 0;
  virtual const ProcessGroup& group() const = 0;
  virtual Command command() const = 0;
  /// Whether the command needs the training data: `train` and `check` do.
  bool trains() const { return command() == Command::train || command() == Command::check; }
  /// Whether a checkpoint will replace the weights that the task starts with.
  virtual bool resumes() const = 0;

  /// `data.train` and `data.val`. They are empty if unset.
  virtual const std::filesystem::path& train_path() const = 0;
  virtual const std::filesystem::path& val_path() const = 0;
  /// `seed` and `model.dtype`.
  virtual uint64_t seed() const = 0;
  virtual at::ScalarType dtype() const = 0;

  /// The model that `model.name` names, among those that were registered for this task.
  virtual ModelFactory& model_factory() const = 0;

  /// The weights that this command should start from, if any. Unless it trains, they are the
  /// output's model.safetensors, or else `model.weights`, which is also what a new run takes.
  virtual std::optional<io::TensorFile> open_weights() = 0;
  /// For weights of another layout: `model.weights`, which must exist.
  virtual std::filesystem::path starting_weights() = 0;
  /// For the same: that file in the output, if this command should take it.
  virtual std::optional<std::filesystem::path> trained_weights(const std::string& file) = 0;

  /// A line for the user, which rank 0 prints.
  virtual void note(const std::string& line) = 0;
};

}  // namespace lockstep::trainer
