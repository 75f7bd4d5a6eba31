// Supervised fine-tuning, and direct preference optimisation (Rafailov et al., arXiv 2305.18290).
#include <lockstep/trainer/tasks/language/language_task.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer {
namespace language {
namespace {

class Sft final : public LanguageTask {
 public:
  Sft() : LanguageTask(/*pairs=*/false) { unit = "tokens"; }

  Loss loss(const data::Batch& batch, Step& /*step*/) override {
    // Nothing predicts the first token.
    const at::Tensor targets = batch["labels"].slice(1, 1) != models::CausalLmImpl::kIgnored;
    return {-log_probs(batch).sum(), targets.sum().item<int64_t>()};
  }
};

class Dpo final : public LanguageTask {
 public:
  Dpo() : LanguageTask(/*pairs=*/true) { unit = "pairs"; }

  void declare(Keys& keys) override {
    LanguageTask::declare(keys);
    keys.add("dpo.beta", &beta_).above(0).harmless();
  }

  Loss loss(const data::Batch& batch, Step& step) override {
    const int64_t pairs = batch.size();
    const at::Tensor of_reference = reference_log_probs(batch);
    const at::Tensor rewards = beta_ * (log_probs(batch) - of_reference).sum(1);
    const at::Tensor margins = rewards.narrow(0, 0, pairs) - rewards.narrow(0, pairs, pairs);
    step.means["reward_margin"].add(margins, pairs);
    step.means["reward_accuracy"].add(margins > 0, pairs);
    return {-at::log_sigmoid(margins).sum(), pairs};
  }

 private:
  double beta_ = 0.1;
};

}  // namespace
}  // namespace language

void register_language(Trainer& trainer) {
  trainer.register_task<language::Sft>("sft").register_task<language::Dpo>("dpo");
}

}  // namespace lockstep::trainer
