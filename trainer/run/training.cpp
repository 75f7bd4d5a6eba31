#include "training.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/callbacks/report.h>
#include <lockstep/trainer/reports/page.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/parameters.h>
#include <lockstep/trainer/run/validation.h>

namespace lockstep::trainer {

Training::Training(Run& run, const StopSignals& stop)
    : run_(run),
      settings_(run.settings),
      stop_(stop),
      checkpoints_(run.group(), settings_.output / "checkpoints",
                   {.keep = static_cast<int>(settings_.checkpoint.keep)}),
      resume_check_(run),
      ddp_(run.place_model()),
      steps_(run, ddp_),
      callbacks_(std::move(run.job.callbacks)) {
  // The tables are written before any other callback validates again, and the page after the log.
  callbacks_.insert(callbacks_.begin(), std::make_shared<ValidationTables>(run));
  callbacks_.push_back(std::make_shared<MetricsLogger>(run, validation_due_));
  callbacks_.push_back(std::make_shared<Console>(run));
  callbacks_.push_back(std::make_shared<ReportWriter>(run, resume_check_.changes()));
  resume_check_.gather_base_checksums();
  checkpoints_.track("run", *this);
}

void Training::checkpoint(Archive& archive) {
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
  steps_.checkpoint(archive);
  // A checkpoint of lockstep 0.1 has neither.
  if (!archive.loading() || archive.has("healthy")) {
    archive.field("healthy", healthy_);
    archive.field("validation_due", validation_due_);
  }
  for (const auto& callback : callbacks_) callback->checkpoint(*this, archive);
}

int Training::run() {
  step_ = saved_step_ = checkpoints_.resume().value_or(0);
  if (run_.resumes() && step_ == 0)
    throw std::runtime_error("the checkpoints were removed while the job was starting.");
  validation_due_ = validation_due_ && task().val;
  if (is_finished_already()) {
    report_finished();
    return 0;
  }
  try {
    begin();
    validate_if_due();
    while (step_ < total_steps() && !finishes_early_) advance();
    finish();
    return 0;
  } catch (const Stopped&) {
    save_checkpoint();
    checkpoints_.wait();
    end(Ending::stopped);
    say(fmt::format("Stopped after step {}, and saved. The same command goes on from there.",
                    step_));
    return kStoppedBySignal;
  } catch (const std::exception& error) {
    if (healthy_.diverging() && healthy_.step().value_or(saved_step_) < saved_step_) {
      say(fmt::format(
          "The last healthy checkpoint is that of step {}. To go on from it with a lower rate, "
          "remove the later ones from {}.",
          *healthy_.step(), (settings_.output / "checkpoints").string()));
    }
    const auto* const of_torch = dynamic_cast<const c10::Error*>(&error);
    for (const auto& callback : callbacks_)
      callback->on_exit(*this, Ending::failed,
                        of_torch != nullptr ? of_torch->msg() : error.what());
    throw;
  }
}

// The last checkpoint comes before the last validation, and run.json says whether the rest
// followed.
bool Training::is_finished_already() const {
  // A run that was ended early goes on only for a change that may bear on that.
  const auto may_prolong = [](const Change& change) {
    const std::string section = change.key.substr(0, change.key.find('.'));
    return std::ranges::count(
               std::array{"optimizer", "schedule", "model", "data", "checkpoint", "distributed"},
               section) == 0;
  };
  const bool at_end = step_ >= total_steps();
  if (step_ == 0 || (!at_end && std::ranges::any_of(resume_check_.changes(), may_prolong)))
    return false;
  bool finished = at_end && !validation_due_;
  run_.on_rank_zero([&] { finished |= Summary::read(settings_.output).finished_at(step_); });
  return run_.group().any(finished);
}

void Training::report_finished() {
  // It may have been stopped here, on its way to a later end.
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

void Training::begin() {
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
  steps_.start(step_);
}

void Training::advance() {
  steps_.take(++step_, [&] {
    for (const auto& callback : callbacks_) callback->on_step_end(*this);
  });
  if (step_ % settings_.train.log_every == 0) {
    const Record record = steps_.record(step_);
    for (const auto& callback : callbacks_) callback->on_log(*this, record);
  }
  const bool last = step_ == total_steps() || finishes_early_;
  const int64_t every = settings_.checkpoint.every_steps;
  validation_due_ =
      task().val &&
      (last || step_ % settings_.train.val_every_steps.value_or(steps_per_epoch()) == 0);
  save_due_ |= every > 0 && step_ % every == 0;
  if (healthy_.needs_loss() || save_due_ || validation_due_ || last)
    healthy_.observe(steps_.loss());

  if (stop_.received(run_.group()) && (!last || validation_due_)) throw Stopped{};
  if (validation_due_ && (every > 0 || !has_validated_ || last)) {
    // The validation may fail, or outlast the job's time.
    save_checkpoint(last);
    checkpoints_.wait();
  } else if (save_due_ && !last && std::isfinite(steps_.loss())) {
    save_checkpoint();
  }
  validate_if_due();
}

void Training::validate_if_due() {
  if (!validation_due_) return;
  Record record = validate();
  for (const auto& callback : callbacks_) callback->on_validation_end(*this, record);
  for (const auto& callback : callbacks_) callback->on_log(*this, record);
  validation_due_ = false;
  has_validated_ = true;
  steps_.restart_clock();
}

Record Training::validate() { return trainer::validate(run_, step_, &stop_); }

void Training::save_checkpoint(bool is_last) {
  checkpoints_.protect(is_last && !healthy_.diverging() ? std::nullopt : healthy_.step());
  checkpoints_.save(step_);
  healthy_.saved(saved_step_ = step_);
  save_due_ = false;
}

void Training::save_weights(const std::string& folder) {
  const std::filesystem::path path = settings_.output / folder;
  run_.on_rank_zero([&] { io::create_folder(path); });
  io::Metadata metadata = run_.config().saved();
  metadata["step"] = std::to_string(step_);
  task().save(run_.group(), path, metadata);
}

void Training::finish() {
  ddp_.check_replicas();
  save_weights("");
  for (const auto& callback : callbacks_) callback->on_train_end(*this);
  save_checkpoint(/*is_last=*/true);
  checkpoints_.wait();
  end(Ending::finished);
  say(fmt::format("Done. The weights and report.html are in {}.", settings_.output.string()));
}

void Training::end(Ending ending) {
  // No rank may exit, and have its launcher kill rank 0, before the report is written.
  const Scope slow = run_.group().slow_section("writing the report");
  run_.group().together([&] {
    for (const auto& callback : callbacks_) callback->on_exit(*this, ending, "");
  });
}

}  // namespace lockstep::trainer
