#pragma once

#include <functional>
#include <set>

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/config.h>

namespace lockstep::trainer {

class ModelFactory;

enum class Command { train, eval, predict, check, generate, merge };

/// What decides a sample's side of a split.
struct Lot {
  /// A checksum of the sample's name or contents, with the split's seed.
  uint64_t number = 0;
  /// Each group, such as a class, has its own part held out.
  std::string group = {};
  /// The sample's file, if it has one. Copies of a file land on one side.
  std::filesystem::path file = {};
};

/// What a task or a model is told of its job. lockstep implements it. It may be kept for later
/// calls, but not for a destructor.
class LOCKSTEP_API Context {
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

  /// For `data.val_fraction`: which of so many samples are for validation. A new run draws that
  /// part by their lots. A resume, `eval` and `predict` get the samples that the run held out then.
  /// Call it once, in `setup`. It throws if no sample is held out.
  virtual std::vector<bool> hold_out(
      int64_t samples, double fraction,
      const std::function<Lot(int64_t index, uint64_t seed)>& lot_of) = 0;

  /// Names further files that a key stands for, such as masks, so that a resume notices a change to
  /// them. It does so anyway for a key that is a path, and for the files that samples are named
  /// for.
  virtual void depends_on(const std::string& key, std::vector<std::filesystem::path> files) = 0;
  /// Once the checkpoint has been loaded: the keys whose values or files differ from those that it
  /// was saved with. Files that have only moved, or that are not read again, do not count.
  virtual const std::set<std::string>& changed_keys() const = 0;

  /// A line for the user, which rank 0 prints. The report keeps those that start with "warning: ".
  virtual void note(const std::string& line) = 0;
};

}  // namespace lockstep::trainer
