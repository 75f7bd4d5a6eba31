#pragma once

#include <lockstep/core/optimizer.h>
#include <lockstep/export.h>
#include <lockstep/trainer/record.h>
#include <lockstep/trainer/task.h>

namespace lockstep::trainer {

/// The training loop, as a callback sees it. lockstep implements it.
class LOCKSTEP_API Loop {
 public:
  virtual ~Loop() = default;

  virtual const Context& context() const = 0;
  virtual Task& task() = 0;
  virtual DistributedDataParallel& ddp() = 0;
  virtual Optimizer& optimizer() = 0;

  /// The number of steps that have been taken.
  virtual int64_t step() const = 0;
  virtual int64_t total_steps() const = 0;
  virtual int64_t steps_per_epoch() const = 0;

  /// Collective. Scores the model as it is now on the validation data, and logs nothing.
  virtual Record validate() = 0;
  /// Collective. Saves the model as it is now, in that folder of the output.
  virtual void save_weights(const std::string& folder) = 0;
  /// Makes this step the last. Call it on every rank alike.
  virtual void finish_early() = 0;
  /// Rank 0 prints a line.
  virtual void say(const std::string& line) = 0;
};

enum class Ending { finished, stopped, failed };

/// Code that runs at points of the training loop. Every rank calls each method, so it may use
/// collectives, except in `on_exit`.
class LOCKSTEP_API Callback {
 public:
  virtual ~Callback() = default;

  virtual void declare(Keys& /*keys*/) {}

  /// After the checkpoint has been loaded, if there is one.
  virtual void on_train_start(Loop& /*loop*/) {}
  /// After each optimizer step. If this or `on_log` fails in any callback, the resumed run calls
  /// both again for that step, with the state that they had before.
  virtual void on_step_end(Loop& /*loop*/) {}
  /// Before the record is logged, so it may add scores. A run that resumes from the step of a
  /// validation takes that validation again, with the state that it had before.
  virtual void on_validation_end(Loop& /*loop*/, Record& /*record*/) {}
  virtual void on_log(Loop& /*loop*/, const Record& /*record*/) {}
  /// After the final weights have been saved.
  virtual void on_train_end(Loop& /*loop*/) {}
  /// Last of all, however the run ends. `error` is that of a failure.
  virtual void on_exit(Loop& /*loop*/, Ending /*ending*/, const std::string& /*error*/) {}

  /// It is also called after each step, for a copy to go back to after an error, so it may use no
  /// collective. An earlier run may not have had this callback, so ask `archive.has` when loading.
  virtual void checkpoint(Loop& /*loop*/, Archive& /*archive*/) {}
};

}  // namespace lockstep::trainer
