#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <lockstep/data/random.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/feed.h>
#include <lockstep/trainer/gpu_memory.h>
#include <lockstep/trainer/reports/html.h>
#include <lockstep/trainer/reports/progress.h>
#include <lockstep/trainer/step_clock.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

// The first steps are spent warming caches, and would mislead in a trace.
constexpr int64_t kStepsBeforeTrace = 3;

// With one wait for all of them, where `item` would wait for each.
void move_to_host(c10::Device device, const std::vector<at::Tensor*>& tensors) {
  if (device.is_cpu()) return;
  for (at::Tensor* tensor : tensors) {
    if (tensor->defined()) *tensor = tensor->to(at::kCPU, /*non_blocking=*/true);
  }
  c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

class Training {
 public:
  explicit Training(Run& run)
      : run_(run),
        config_(run.config),
        task_(*run.task),
        checkpoints_(run.group, config_.output / "checkpoints",
                     {.keep = static_cast<int>(config_.checkpoint.keep)}),
        ddp_(run.place_model()),
        optimizer_(make_optimizer(run, ddp_)),
        schedule_(make_schedule(run, *optimizer_)),
        progress_(run.total_steps(), run.steps_per_epoch(), task_.unit),
        clock_(run.group.device()) {
    if (config_.train.precision == "fp16") scaler_.emplace(run.group);
    checkpoints_.track("run", *this);
  }

  int run(const StopSignals& stop) {
    const int64_t start = checkpoints_.resume().value_or(0);
    const int64_t total = run_.total_steps();
    if (start >= total) return already_finished(start);
    if (start > 0) run_.say(fmt::format("Resuming from the checkpoint of step {}.", start));
    if (!ema_) start_ema();
    run_.on_rank_zero([&] { log_.emplace(config_.output, start > 0 ? start : -1); });

    Feed feed = Feed::for_training(run_, start);
    clock_.restart();
    for (int64_t step = start + 1; step < total; ++step) {
      advance(feed, step, step - start);
      const bool stopping = stop.received(run_.group);
      const int64_t every = config_.checkpoint.every_steps;
      if (stopping || (every > 0 && step % every == 0)) checkpoints_.save(step);
      if (!stopping) continue;
      finish();
      say(fmt::format("Stopped after step {}, and saved. The same command goes on from there.",
                      step));
      return kStoppedBySignal;
    }
    advance(feed, total, total - start);
    ddp_.check_replicas();
    // The last checkpoint says that the run is finished, so it comes after all else.
    save_final_weights(total);
    checkpoints_.save(total);
    finish();
    say(fmt::format("Done. The weights and report.html are in {}.", config_.output.string()));
    return 0;
  }

  // The position in the data and the random state follow from the step.
  void checkpoint(Archive& archive) {
    check_same_run(archive);
    task_.checkpoint_model(archive);
    archive.field("optimizer", *optimizer_);
    archive.field("schedule", schedule_);
    archive.field("best", best_);
    // A resumed run may turn these on. They then start from here.
    if (archive.loading()) start_ema();
    if (ema_ && (!archive.loading() || archive.has("ema"))) archive.field("ema", *ema_);
    if (scaler_ && (!archive.loading() || archive.has("scaler"))) archive.field("scaler", *scaler_);
  }

 private:
  void check_same_run(Archive& archive) const {
    std::map<std::string, std::string> now = config_.fixed;
    now["data.train"] = fmt::format("{} samples", task_.train->size());
    std::string stored = io::to_text(io::Json(now));
    archive.field("config", stored);
    auto then = io::parse_json(stored).get<std::map<std::string, std::string>>();
    // Another model changes its own keys too, and the name is the one to speak of.
    for (const std::string& key : {std::string("task"), std::string("model.name")})
      refuse_change(key, now[key], then[key]);
    for (const auto& [key, value] : then) {
      if (now.contains(key)) refuse_change(key, now[key], value);
    }
  }

  void refuse_change(const std::string& key, const std::string& now,
                     const std::string& then) const {
    if (now == then) return;
    config_.refuse(key,
                   fmt::format("it is {}, but the run in {} has {}. Change it back to resume, or "
                               "choose another output to start afresh.",
                               now, config_.output.string(), then));
  }

  void start_ema() {
    if (config_.train.ema_decay) ema_.emplace(ddp_, *config_.train.ema_decay);
  }

  void advance(Feed& feed, int64_t step, int64_t steps_here) {
    const int64_t traced = config_.train.trace_steps;
    if (traced > 0 &&
        steps_here == std::min(kStepsBeforeTrace, run_.total_steps() - step + steps_here - 1) + 1) {
      clock_.trace.emplace(run_.group);
    }
    const double rate = optimizer_->param_groups()[0].options().get_lr();
    const bool logs = step % config_.train.log_every == 0;
    Scores scores = take_step(feed, step, logs);
    const bool last = step == run_.total_steps();
    if (clock_.trace && (last || steps_here == kStepsBeforeTrace + traced)) {
      clock_.trace->save(config_.output / "trace.json");
      clock_.trace.reset();
    }
    if (logs) log_step(step, scores, rate);
    if (task_.val && (last || step % run_.steps_per_epoch() == 0)) validate_at(step);
  }

  void log_step(int64_t step, Scores& scores, double rate) {
    at::Tensor norm = optimizer_->gradient_norm();
    std::vector<at::Tensor*> on_device{&norm};
    for (auto& [name, mean] : scores) on_device.push_back(&mean.sum_on_device());
    move_to_host(run_.group.device(), on_device);

    Record record{.split = "train", .step = step};
    add_scores(run_.group, scores, record);
    record.values.emplace_back("lr", rate);
    if (config_.train.clip_norm && record.count > 0)
      record.values.emplace_back("grad_norm", norm.item<double>());
    clock_.report(record);
    if (const c10::Device device = run_.group.device(); device.is_cuda()) {
      record.values.emplace_back("peak_gpu_mib",
                                 static_cast<double>(gpu_memory(device).reserved.peak >> 20));
    }
    write(record);
  }

  Scores take_step(Feed& feed, int64_t step, bool logs) {
    Scores scores;
    const int64_t micro_batches = feed.micro_batches(step);
    for (int64_t micro = 0; micro < micro_batches; ++micro) {
      const data::Batch batch = clock_.time(StepClock::data, [&] { return feed.next(); });
      const uint64_t seed = run_.group.seed_per_rank(
          data::mix_seeds({static_cast<uint64_t>(config_.seed), static_cast<uint64_t>(step),
                           static_cast<uint64_t>(micro)}));
      const at::Tensor loss_sum = clock_.time(StepClock::forward, [&] {
        const Autocast autocast(run_.group.device(), dtype_named(config_.train.precision));
        return task_.loss_sum(batch, seed, scores);
      });
      if (logs) scores["loss"].add(loss_sum, batch.count);
      clock_.time(StepClock::backward, [&] {
        const Scope local = micro + 1 < micro_batches ? ddp_.no_sync() : nullptr;
        ddp_.backward(scaler_ ? scaler_->scale(loss_sum) : loss_sum, batch.count);
      });
    }
    feed.check_unreadable(step);
    clock_.time(StepClock::optimizer, [&] {
      scaler_ ? scaler_->step(*optimizer_) : void(optimizer_->step());
      if (scaler_) scaler_->update();
      optimizer_->zero_grad();
      schedule_.step();
      if (ema_) ema_->update();
    });
    clock_.count_step();
    return scores;
  }

  void validate_at(int64_t step) {
    auto [record, outcomes] = validate(run_, step);
    outcomes_ = std::move(outcomes);
    const double score = record.find("accuracy").value_or(-record.find("loss").value_or(NAN));
    if (ema_) {
      const Scope averaged = ema_->swap_in();
      const Record of_average = validate(run_, step).record;
      for (const auto& [name, value] : of_average.values)
        record.values.emplace_back("ema_" + name, value);
    }
    write(record);
    if (score > best_) {
      best_ = score;
      save_into(config_.output / "best", step);
    }
    clock_.restart();
  }

  void save_into(const fs::path& folder, int64_t step) {
    run_.on_rank_zero([&] { fs::create_directories(folder); });
    task_.save(run_.group, folder, step);
  }

  void save_final_weights(int64_t step) {
    save_into(config_.output, step);
    if (!ema_) return;
    const Scope averaged = ema_->swap_in();
    save_into(config_.output / "ema", step);
  }

  void finish() {
    checkpoints_.wait();
    run_.on_rank_zero([&] {
      if (outcomes_) write_class_tables(config_.output, *outcomes_);
      write_report(config_.output, config_.all, outcomes_);
    });
  }

  int already_finished(int64_t step) {
    // It may have been stopped here, on its way to a later end.
    const auto saved = [&](const char* name) {
      return fs::exists(config_.output / name) &&
             io::open_safetensors(config_.output / name).metadata["step"] == std::to_string(step);
    };
    if (run_.group.any(run_.group.rank() == 0 && !saved("model.safetensors") &&
                       !saved("adapter_model.safetensors"))) {
      save_final_weights(step);
    }
    say(fmt::format(
        "The run in {0} is finished already, at step {1}. Raise train.epochs or "
        "train.max_steps to go on. To start afresh, remove {0} or choose another output.",
        config_.output.string(), step));
    return 0;
  }

  void write(const Record& record) {
    if (!log_) return;
    log_->write(record);
    progress_.show(record);
  }

  void say(const std::string& line) {
    if (run_.group.rank() == 0) progress_.say(line);
  }

  Run& run_;
  const Config& config_;
  Task& task_;
  Checkpoints checkpoints_;
  DistributedDataParallel ddp_;
  std::unique_ptr<Optimizer> optimizer_;
  Schedule schedule_;
  std::optional<LossScaler> scaler_;
  std::optional<Ema> ema_;
  /// The highest validation accuracy, or the lowest loss with its sign turned.
  double best_ = -INFINITY;
  std::optional<Outcomes> outcomes_;
  std::optional<MetricsLog> log_;
  Progress progress_;
  StepClock clock_;
};

}  // namespace

int train(Run& run, const StopSignals& stop) {
  run.on_rank_zero([&] { create_output_folder(run.config); });
  return Training(run).run(stop);
}

}  // namespace lockstep::trainer
