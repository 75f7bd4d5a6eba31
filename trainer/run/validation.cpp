#include "validation.h"

#include <lockstep/trainer/run/means.h>
#include <lockstep/trainer/run/micro_batches.h>

namespace lockstep::trainer {

void for_each_val_batch(const RunContext& run, const std::function<void(const data::Batch&)>& visit,
                        const StopSignals* stop) {
  const at::NoGradGuard no_grad;
  const Autocast autocast(run.group().device(), run.precision());
  run.set_training(false);
  const Scope back_to_training(nullptr, [&](void*) { run.set_training(true); });
  for (MicroBatches batches = MicroBatches::for_validation(run); !batches.done();) {
    const data::Batch batch = batches.next();
    visit(batch);
    if (batch.ends_step) batches.check_unreadable();
    // Without a collective for each batch, a fast rank could time out at the end, while it waits
    // for the others to finish their shares.
    if (stop == nullptr) run.group().barrier();
    if (stop != nullptr && stop->received(run.group())) throw Stopped{};
  }
}

Record validate(const RunContext& run, int64_t step, const StopSignals* stop) {
  Task& task = *run.task;
  for (const auto& metric : task.metrics) metric->reset();
  Means means;
  Step evaluation{.training = false, .means = means.of_task};
  const auto score = [&](const data::Batch& loaded) {
    for (const data::Batch& batch : micro_batches_of(task, loaded, [&] { return evaluation; }))
      means.loss.add(task.loss(batch, evaluation));
  };
  for_each_val_batch(run, score, stop);
  Record record{.split = "val", .step = step};
  means.add_to(record, run.group());
  for (const auto& metric : task.metrics) {
    for (auto& score : metric->compute(run.group())) record.values.push_back(std::move(score));
  }
  return record;
}

}  // namespace lockstep::trainer
