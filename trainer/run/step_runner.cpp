#include "step_runner.h"

#include <lockstep/trainer/run/gpu_memory.h>
#include <lockstep/trainer/run/optimizers.h>

namespace lockstep::trainer {
namespace {

// The first steps are spent warming caches, and would mislead in a trace.
constexpr int64_t kStepsBeforeTrace = 3;

}  // namespace

StepRunner::StepRunner(const RunContext& run, DistributedDataParallel& ddp)
    : run_(run),
      ddp_(ddp),
      optimizer_(make_optimizer(run, ddp)),
      schedule_(make_schedule(run, *optimizer_)),
      clock_(run.group().device()) {
  if (run.precision() == at::kHalf) scaler_.emplace(run.group());
}

void StepRunner::start(int64_t steps_done) {
  // NOLINTNEXTLINE(modernize-make-unique): it can be neither copied nor moved
  batches_.reset(new MicroBatches(MicroBatches::for_training(run_, steps_done)));
  first_traced_ = std::min(steps_done + kStepsBeforeTrace + 1, run_.total_steps());
  clock_.restart();
}

void StepRunner::compute_gradients(int64_t step) {
  const int64_t traced = run_.settings.train.trace_steps;
  if (traced > 0 && step == first_traced_) clock_.trace.emplace(run_.group());
  open_means_ = {};
  uint64_t micro_batches = 0;
  const auto next_step = [&] {
    const uint64_t seed =
        data::mix_seeds({run_.seed(), static_cast<uint64_t>(step), micro_batches++});
    return Step{true, run_.group().seed_per_rank(seed), open_means_.of_task, step};
  };
  for (bool ends_step = false; !ends_step;) {
    const std::vector<data::Batch> batches = clock_.time(StepClock::data, [&] {
      const data::Batch loaded = batches_->next();
      const Autocast autocast(run_.group().device(), run_.precision());
      return micro_batches_of(*run_.task, loaded, next_step);
    });
    for (const data::Batch& batch : batches) forward_and_backward(batch, next_step());
    ends_step = batches.back().ends_step;
  }
  batches_->check_unreadable();
}

void StepRunner::update(const std::function<void()>& after) {
  rate_ = optimizer_->param_groups()[0].options().get_lr();
  clock_.time(StepClock::optimizer, [&] {
    scaler_ ? scaler_->step(*optimizer_) : void(optimizer_->step());
    if (scaler_) scaler_->update();
    optimizer_->zero_grad();
    schedule_.step();
    after();
  });
  clock_.count_step();
  means_ = std::move(open_means_);
  fetched_ = false;
}

void StepRunner::save_trace(int64_t step) {
  const int64_t traced = run_.settings.train.trace_steps;
  if (clock_.trace && (step == run_.total_steps() || step == first_traced_ + traced - 1)) {
    clock_.trace->save(run_.settings.output / "trace.json");
    clock_.trace.reset();
  }
}

void StepRunner::forward_and_backward(const data::Batch& batch, Step step) {
  const Loss loss = clock_.time(StepClock::forward, [&] {
    const Autocast autocast(run_.group().device(), run_.precision());
    const nn::RowSeeds seeds(seeds_of_samples(run_, batch, step.number));
    return run_.task->loss(batch, step);
  });
  open_means_.loss.add(loss);
  recent_loss_.add(loss);
  clock_.time(StepClock::backward, [&] {
    const Scope local = batch.ends_step ? nullptr : ddp_.no_sync();
    const at::Tensor sum = scaler_ && loss.sum.defined() ? scaler_->scale(loss.sum) : loss.sum;
    ddp_.backward(sum, loss.weight.value_or(loss.count));
  });
}

void StepRunner::fetch_results() {
  if (std::exchange(fetched_, true)) return;
  gradient_norm_ = optimizer_->gradient_norm();
  std::vector<at::Tensor*> tensors{&gradient_norm_, &means_->loss.sum_on_device(),
                                   &recent_loss_.sum_on_device()};
  for (auto& [name, mean] : means_->of_task) tensors.push_back(&mean.sum_on_device());
  move_to_host(run_.group().device(), tensors);
}

std::optional<double> StepRunner::loss() {
  if (!means_) return {};
  fetch_results();
  const Mean::Result result = means_->loss.reduce(run_.group());
  return result.count > 0 ? result.value : 0;
}

Record StepRunner::record(int64_t step) {
  fetch_results();
  Record record{.split = "train", .step = step};
  means_->add_to(record, run_.group());
  record.mean_loss = std::exchange(recent_loss_, {}).reduce(run_.group()).value;
  record.values.emplace_back("lr", rate_);
  if (run_.settings.train.clip_norm && record.count > 0)
    record.values.emplace_back("grad_norm", gradient_norm_.item<double>());
  clock_.report(record);
  if (const c10::Device device = run_.group().device(); device.is_cuda())
    record.values.emplace_back("peak_gpu_mib",
                               static_cast<double>(gpu_memory(device).reserved.peak >> 20));
  return record;
}

void StepRunner::checkpoint(Archive& archive) {
  archive.field("optimizer", *optimizer_);
  archive.field("schedule", schedule_);
  // A resumed run may turn loss scaling on, and the scaler then keeps its initial state.
  if (scaler_ && (!archive.loading() || archive.has("scaler"))) archive.field("scaler", *scaler_);
}

}  // namespace lockstep::trainer
