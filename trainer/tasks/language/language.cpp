// Supervised fine-tuning, and direct preference optimisation (Rafailov et al., arXiv 2305.18290).
#include <lockstep/trainer/rewards.h>
#include <lockstep/trainer/tasks/language/language_task.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer {
namespace language {
namespace {

class Sft final : public LanguageTask {
 public:
  Sft() : LanguageTask(RowKind::targets) {
    unit = "tokens";
    defaults.emplace_back("optimizer.lr=2e-5");
  }

  Loss loss(const data::Batch& batch, Step& /*step*/) override {
    const at::Tensor& labels = batch["labels"];
    return {-policy_.model().log_probs(sequences(batch), labels).sum(),
            (labels != kIgnored).sum().item<int64_t>()};
  }
};

class Dpo final : public LanguageTask {
 public:
  Dpo() : LanguageTask(RowKind::pair) {
    unit = "pairs";
    defaults.emplace_back("optimizer.lr=1e-6");
  }

  void declare(Keys& keys) override {
    LanguageTask::declare(keys);
    keys.add("dpo.beta", &beta_).above(0);
  }

  Loss loss(const data::Batch& batch, Step& step) override {
    const int64_t pairs = batch.size();
    const models::Sequences both = sequences(batch);
    const at::Tensor of_reference = policy_.reference_log_probs(both, batch["labels"]);
    const at::Tensor of_policy = policy_.model().log_probs(both, batch["labels"]);
    const at::Tensor rewards = beta_ * sum_by_sequence(of_policy - of_reference, both.lengths);
    const at::Tensor margins = rewards.narrow(0, 0, pairs) - rewards.narrow(0, pairs, pairs);
    step.means["reward_margin"].add(margins, pairs);
    step.means["reward_accuracy"].add(margins > 0, pairs);
    return {-at::log_sigmoid(margins).sum(), pairs};
  }

 private:
  // Dropout would set the model apart from its reference before it has learnt anything.
  Policy::Needs needs() const override {
    return {.reference = true, .other_reference = true, .dropout = false};
  }

  double beta_ = 0.1;
};

}  // namespace
}  // namespace language

void register_language(Trainer& trainer) {
  trainer.register_task<language::Sft>("sft").register_task<language::Dpo>("dpo");
  register_rewards(trainer, {});
}

}  // namespace lockstep::trainer
