// Group relative policy optimisation (Shao et al., arXiv 2402.03300) on a tiny language model. The
// prompt is a digit, and the reward is for counting down from it to 1 and then stopping.
#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>
#include <lockstep/models/causal_lm.h>

namespace {

using lockstep::models::CausalLm;
using torch::Tensor;

constexpr int64_t kStop = 0;
constexpr int64_t kVocabulary = 6;
constexpr int64_t kPrompts = 4;
constexpr int64_t kSamples = 16;  // to each prompt

struct Completions {
  Tensor tokens;  // the prompt, then the answer
  Tensor labels;  // kIgnored outside the answer
};

// Generating calls no collective, so a rank whose answers all end early just gets on with it.
Completions sample(CausalLm& policy, const Tensor& prompts) {
  const torch::NoGradGuard no_grad;
  constexpr int64_t kIgnored = CausalLm::Impl::kIgnored;
  Completions all{prompts.unsqueeze(1), torch::full_like(prompts, kIgnored).unsqueeze(1)};
  Tensor stopped = prompts < 0;
  while (all.tokens.size(1) <= kVocabulary && !stopped.all().item<bool>()) {
    const Tensor next = policy(all.tokens).select(1, -1).softmax(1).multinomial(1);
    all.tokens = torch::cat({all.tokens, next}, 1);
    all.labels = torch::cat({all.labels, next.masked_fill(stopped.unsqueeze(1), kIgnored)}, 1);
    stopped |= next.squeeze(1) == kStop;
  }
  return all;
}

// The part of the right answer that came before the first mistake.
Tensor reward(const Completions& all) {
  const Tensor prompts = all.tokens.slice(1, 0, 1);
  const Tensor wanted = prompts - torch::arange(1, all.labels.size(1), prompts.options());
  return (all.labels.slice(1, 1) == wanted).cumprod(1).sum(1) / prompts.squeeze(1);
}

}  // namespace

int main() {
  const auto group = lockstep::init_process_group();
  group.seed_per_rank(0);
  const lockstep::models::CausalLmOptions options{
      .vocabulary = kVocabulary, .hidden = 32, .intermediate = 64, .layers = 2, .heads = 2};
  CausalLm policy(options);
  policy->to(group.device());
  lockstep::DistributedDataParallel ddp(group, *policy);
  CausalLm reference = lockstep::frozen_copy(group, *policy, CausalLm(options));
  lockstep::AdamW optimizer(ddp, policy->parameters(), 3e-3, {.clip_norm = 1});

  for (int step = 0; step <= 100; ++step) {
    const Tensor prompts = torch::randint(1, kVocabulary, {kPrompts},
                                          torch::dtype(torch::kLong).device(group.device()));
    const Completions all = sample(policy, prompts.repeat_interleave(kSamples));
    const Tensor rewards = reward(all).view({kPrompts, kSamples});
    const Tensor advantages =
        (rewards - rewards.mean(1, true)) / (rewards.std(1, true, true) + 1e-4);

    const Tensor log_probs = policy->log_probs(all.tokens, all.labels);
    const Tensor log_ratio = reference->log_probs(all.tokens, all.labels) - log_probs;
    const Tensor divergence = log_ratio.exp() - log_ratio - 1;
    optimizer.zero_grad();
    // Each token counts alike, however unevenly the ranks came by them.
    ddp.backward(((0.02 * divergence) - (advantages.view({-1, 1}) * log_probs)).sum(),
                 (all.labels >= 0).sum());
    optimizer.step();

    if (step % 20 != 0) continue;
    lockstep::Mean mean;
    mean.add(rewards, rewards.numel());
    const double value = mean.reduce(group).value;
    if (group.rank() == 0) std::cout << "step " << step << " reward " << value << '\n';
  }
}
