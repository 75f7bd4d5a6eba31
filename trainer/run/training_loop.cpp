#include "training_loop.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/callbacks/best_weights.h>
#include <lockstep/trainer/callbacks/report.h>
#include <lockstep/trainer/reports/page.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/parameters.h>
#include <lockstep/trainer/run/validation.h>

namespace lockstep::trainer {
namespace {

// Copying more than this before every step would slow it.
constexpr int64_t kMostMibOfOwnState = 64;

std::string message_of(const std::exception& error) {
  const auto* const of_torch = dynamic_cast<const c10::Error*>(&error);
  return of_torch != nullptr ? of_torch->msg() : error.what();
}

}  // namespace

TrainingLoop::TrainingLoop(RunContext& run)
    : run_(run),
      settings_(run.settings),
      checkpoints_(run.group(), settings_.output / "checkpoints",
                   {.keep = static_cast<int>(settings_.checkpoint.keep)}),
      resume_check_(run),
      ddp_(run.place_model()),
      step_runner_(run, ddp_),
      rollback_(ddp_),
      callbacks_(std::move(run.job.callbacks)),
      clock_(settings_.checkpoint.every_s) {
  for (const auto& callback : callbacks_) {
    if (auto average = std::dynamic_pointer_cast<AveragedWeights>(callback)) {
      average_ = std::move(average);
    } else {
      has_own_callbacks_ |= !std::dynamic_pointer_cast<BestWeights>(callback);
    }
  }
  // The tables are written before any other callback validates again, and the page after the log.
  callbacks_.insert(callbacks_.begin(), std::make_shared<ValidationTables>(run));
  callbacks_.push_back(std::make_shared<MetricsLogger>(
      run, [this](const Record& line) { return due_.is_past(line, step_); }));
  callbacks_.push_back(std::make_shared<Console>(run));
  callbacks_.push_back(std::make_shared<ReportWriter>(run, resume_check_.changes()));
  resume_check_.gather_base_checksums();
  checkpoints_.track("run", *this);
}

void TrainingLoop::checkpoint(Archive& archive) {
  resume_check_.checkpoint(archive);
  task().checkpoint(archive);
  if (task().adapters.empty()) archive.field("model", *task().model);
  for (auto& item : task().model->named_parameters()) {
    if (matches_any(task().adapters, item.key()))
      archive.field("model/" + item.key(), item.value());
  }
  for (auto& item : task().model->named_buffers()) {
    if (!task().adapters.empty()) archive.field("model/" + item.key(), item.value());
  }
  step_runner_.checkpoint(archive);
  // A checkpoint of lockstep 0.1 lacks this field.
  if (!archive.loading() || archive.has("healthy")) archive.field("healthy", healthy_);
  due_.checkpoint(archive);
  for (const auto& callback : callbacks_) callback->checkpoint(*this, archive);
}

int TrainingLoop::run(Signals& signals) {
  step_ = saved_step_ = checkpoints_.resume().value_or(0);
  if (run_.resumes() && step_ == 0)
    throw std::runtime_error("the checkpoints were removed while the job was starting.");
  due_.validation = due_.validation && task().val;
  due_.finish = due_.finish && !may_be_prolonged();
  if (is_finished_already()) {
    report_finished();
    return 0;
  }
  run_.group().barrier();
  stop_ = &signals.take_over();
  try {
    begin();
    catch_up();
    while (!is_last_step()) {
      take_step();
      catch_up();
    }
    finish();
    return 0;
  } catch (const std::exception& error) {
    return end_early(error);
  } catch (...) {
    return end_early(std::runtime_error("an exception of an unknown type was thrown."));
  }
}

// A run that a callback ended early continues only if a changed setting may alter that decision.
bool TrainingLoop::may_be_prolonged() const {
  return std::ranges::any_of(resume_check_.changes(), [](const Change& change) {
    const std::string section = change.key.substr(0, change.key.find('.'));
    return std::ranges::count(
               std::array{"optimizer", "schedule", "model", "data", "checkpoint", "distributed"},
               section) == 0;
  });
}

// The last checkpoint comes before the last validation and the final weights, and run.json says
// whether those followed.
bool TrainingLoop::is_finished_already() const {
  const bool at_end = step_ >= total_steps();
  if (step_ == 0 || (!at_end && may_be_prolonged())) return false;
  bool finished = false;
  run_.on_rank_zero([&] {
    const Summary summary = Summary::read(settings_.output);
    const bool broke_off =
        step_ == total_steps() && (summary.status == "running" || summary.status == "failed");
    finished = summary.finished_at(step_) || (at_end && !due_.any_work() && !broke_off);
  });
  return run_.group().any(finished);
}

void TrainingLoop::report_finished() {
  // A run with a later last step may have been stopped at this one, and then has no final weights.
  const auto& outputs = task().outputs;
  const auto is_current = [&](const std::string& name) {
    return step_of_weights(settings_.output / name) == step_;
  };
  if (run_.group().any(run_.group().rank() == 0 && std::ranges::none_of(outputs, is_current))) {
    save_weights("");
    for (const auto& callback : callbacks_) callback->on_train_end(*this);
  }
  run_.on_rank_zero([&] {
    Summary summary = Summary::read(settings_.output);
    if (summary.status.empty() || summary.finished_at(step_)) return;
    summary.status = "finished";
    summary.step = step_;
    write_report(settings_.output, summary);
    summary.write(settings_.output);
  });
  say(fmt::format(
      "The run in {0} is finished already, at step {1}. Raise {2} to go on. To start afresh, "
      "remove {0} or choose another output.",
      settings_.output.string(), step_,
      step_ < total_steps() ? "the limit that ended it early" : "train.epochs or train.max_steps"));
  for (const Change& change : resume_check_.changes())
    say(fmt::format("Its results are those of {} {}, and not of {}.", change.key, change.from,
                    change.to));
}

void TrainingLoop::begin() {
  if (step_ == 0) {
    run_.on_rank_zero([&] {
      if (const auto folder = move_earlier_results_aside(run_))
        say(fmt::format("There is no checkpoint to resume, so the earlier results are now in {}.",
                        folder->string()));
    });
  } else {
    say(fmt::format("Resuming from the checkpoint of step {}.", step_));
    healthy_.saved(step_);
  }
  for (const Change& change : resume_check_.changes()) {
    const bool unused = change.key == "model.weights" && run_.weights_path().empty();
    say(fmt::format("Changed since then: {}.{}", describe(change),
                    unused ? " It is not used, since the checkpoint has the weights." : ""));
  }
  for (const auto& callback : callbacks_) callback->on_train_start(*this);
  step_runner_.start(step_);
}

// The built-in callbacks change their state only in a validation, and the average only with the
// weights.
void TrainingLoop::begin_piece(Piece piece) {
  if (too_large_to_undo_.contains(piece)) return rollback_.pass_point_of_no_return();
  const bool calls_back =
      piece == Piece::validation || (piece == Piece::callbacks && has_own_callbacks_);
  const auto state = [this, calls_back](Archive& archive) {
    task().checkpoint(archive);
    if (!calls_back) return;
    archive.field("finish_due", due_.finish);
    for (const auto& callback : callbacks_) {
      if (callback != average_) callback->checkpoint(*this, archive);
    }
  };
  const int64_t limit = piece == Piece::validation ? INT64_MAX : kMostMibOfOwnState << 20;
  if (rollback_.begin(state, {.is_arbitrary = calls_back, .most_bytes = limit})) return;
  too_large_to_undo_.insert(piece);
  run_.note(fmt::format(
      "warning: the task and the callbacks have over {} MiB of state, which is too much to copy at "
      "each step. So an error loses the steps since the last checkpoint. Lower checkpoint.every_s "
      "to lose fewer.",
      kMostMibOfOwnState));
}

void TrainingLoop::take_step() {
  begin_piece(Piece::gradients);
  step_runner_.compute_gradients(step_ + 1);
  rollback_.pass_point_of_no_return();
  step_runner_.update([&] { average_->update(); });
  due_.callbacks = true;
  if (++step_ % settings_.train.log_every == 0) due_.record = step_runner_.record(step_);
}

void TrainingLoop::catch_up() {
  call_back_if_due();
  validate_if_due();
}

void TrainingLoop::call_back_if_due() {
  if (!due_.callbacks) return;
  begin_piece(Piece::callbacks);
  for (const auto& callback : callbacks_) callback->on_step_end(*this);
  for (const auto& callback : callbacks_) {
    if (due_.record) callback->on_log(*this, *due_.record);
  }
  step_runner_.save_trace(step_);
  // One collective decides whether to save and whether to stop. A stop implies a save.
  enum Wish : uint8_t { go_on, save, stop };
  const Wish own = StopSignals::pending() ? stop : (clock_.is_due() ? save : go_on);
  const int64_t wish = run_.group().reduce(int{own}, Reduce::max);
  rollback_.end();
  due_.callbacks = false;
  due_.record.reset();

  const bool last = is_last_step();
  const int64_t every = settings_.checkpoint.every_steps;
  due_.validation =
      task().val &&
      (last || step_ % settings_.train.val_every_steps.value_or(steps_per_epoch()) == 0);
  save_due_ |= wish == save || (every > 0 && step_ % every == 0);
  const bool looks = healthy_.needs_loss() || save_due_ || due_.validation || last;
  const bool is_sane = looks && observe_loss();

  if (wish == stop && (!last || due_.validation)) throw Stopped{};
  if (last && due_.validation) {
    save_last_checkpoint();
  } else if (due_.validation && (every > 0 || !has_validated_)) {
    // The checkpoint comes first, because the job's time may run out during the validation.
    save_checkpoint(/*is_last=*/false, /*waits=*/true);
  } else if (save_due_ && !last && is_sane) {
    save_checkpoint(/*is_last=*/false, /*waits=*/false);
  }
}

void TrainingLoop::validate_if_due() {
  if (!due_.validation) return;
  begin_piece(Piece::validation);
  Record record = validate();
  for (const auto& callback : callbacks_) callback->on_validation_end(*this, record);
  for (const auto& callback : callbacks_) callback->on_log(*this, record);
  run_.group().barrier();
  rollback_.end();
  due_.validation = false;
  has_validated_ = true;
  step_runner_.restart_clock();
}

Record TrainingLoop::validate() { return trainer::validate(run_, step_, stop_); }

// Returns false if the last step's loss is NaN or infinite.
bool TrainingLoop::observe_loss() {
  const std::optional<double> loss = step_runner_.loss();
  if (loss) healthy_.observe(*loss);
  return std::isfinite(loss.value_or(0));
}

void TrainingLoop::save_checkpoint(bool is_last, bool waits) {
  const auto began = CheckpointClock::Clock::now();
  checkpoints_.protect(is_last && !healthy_.diverging() ? std::nullopt : healthy_.step());
  checkpoints_.save(step_);
  healthy_.saved(saved_step_ = step_);
  save_due_ = false;
  if (waits) checkpoints_.wait();
  clock_.saved(began);
}

// The last checkpoint is written before the final weights, which can be rebuilt from it. If it
// fails, the disk may still have room for the weights.
void TrainingLoop::save_last_checkpoint() {
  try {
    save_checkpoint(/*is_last=*/true, /*waits=*/true);
  } catch (const std::exception&) {
    if (std::isfinite(step_runner_.loss().value_or(0))) save_weights("");
    throw;
  }
}

void TrainingLoop::save_weights(const std::string& folder) {
  const std::filesystem::path path = settings_.output / folder;
  run_.on_rank_zero([&] { io::create_folder(path); });
  io::Metadata metadata = run_.config().saved();
  metadata["step"] = std::to_string(step_);
  task().save(run_.group(), path, metadata);
}

void TrainingLoop::finish() {
  ddp_.check_replicas();
  save_last_checkpoint();
  save_weights("");
  for (const auto& callback : callbacks_) callback->on_train_end(*this);
  end(Ending::finished);
  say(fmt::format("Done. The weights and report.html are in {}.", settings_.output.string()));
}

// It is called while `error` is being handled. After a signal, whatever has ended the work counts
// as the stop, since the signal cuts waits short, and may have killed a reward's processes.
int TrainingLoop::end_early(const std::exception& error) {
  std::exception_ptr cause = std::current_exception();
  std::string message = message_of(error);
  bool stopped = false;
  try {
    if (const std::exception_ptr of_another_rank = rollback_.meet(error)) cause = of_another_rank;
    // A signal does not interrupt the writing of the final weights, and so is not why that failed.
    stopped = stop_->received(run_.group()) && run_.group().any(!is_last_step() || due_.any_work());
    save_last_finished_step(stopped);
  } catch (const std::exception& second) {
    if (std::exchange(stopped, false)) {
      cause = std::current_exception();
      message = message_of(second);
    } else if (message_of(second) != message) {
      say(fmt::format("Step {} could not be saved: {}", step_, message_of(second)));
    }
  }
  if (stopped) {
    end(Ending::stopped);
    return kStoppedBySignal;
  }
  if (healthy_.diverging() && healthy_.step().value_or(saved_step_) < saved_step_) {
    say(fmt::format(
        "The last healthy checkpoint is that of step {}. To go on from it with a lower rate, "
        "remove the later ones from {}.",
        *healthy_.step(), (settings_.output / "checkpoints").string()));
  }
  for (const auto& callback : callbacks_) callback->on_exit(*this, Ending::failed, message);
  std::rethrow_exception(cause);
}

void TrainingLoop::save_last_finished_step(bool stopped) {
  try {
    checkpoints_.wait();
  } catch (const std::exception& error) {
    say("An earlier checkpoint could not be written: " + message_of(error));
  }
  bool is_sound = false;
  run_.group().together([&] { is_sound = rollback_.undo(); });
  is_sound = run_.group().all(is_sound) && step_ > 0;
  const char* const verb = stopped ? "Stopped" : "Failed";
  // A run whose loss is NaN does better to go on from an earlier step.
  if (is_sound && (step_ == saved_step_ || observe_loss() || stopped)) {
    save_checkpoint(/*is_last=*/false, /*waits=*/true);
    say(fmt::format("{} after step {}, and saved. The same command goes on from there.", verb,
                    step_));
  } else if (step_ > 0) {
    say(fmt::format(
        "{} after step {}, in a state that cannot be saved. The same command goes on from the "
        "newest checkpoint, if there is one.",
        verb, step_));
  } else if (stopped) {
    say("Stopped before the first step.");
  }
}

void TrainingLoop::end(Ending ending) {
  // No rank may exit, and have its launcher kill rank 0, before the report is written.
  const Scope slow = run_.group().slow_section("writing the report");
  run_.group().together([&] {
    for (const auto& callback : callbacks_) callback->on_exit(*this, ending, "");
  });
}

}  // namespace lockstep::trainer
