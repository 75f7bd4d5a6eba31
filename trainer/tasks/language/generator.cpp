#include "generator.h"

#include <lockstep/core/weights.h>

namespace lockstep::trainer::language {

void Generator::declare(Keys& keys) {
  keys.add("generate.batch_size", &batch_size_).at_least(1).at_most(1e6);
  keys.add("generate.unshard", &unshards_);
}

int64_t Generator::cache_bytes(const Context& context, const models::CausalLmOptions& model,
                               int64_t draws, int64_t tokens) const {
  const auto element = static_cast<int64_t>(c10::elementSize(context.dtype()));
  return std::min(draws, batch_size_) * tokens * 2 * model.layers * model.key_value_heads *
         model.head_dim * element;
}

std::vector<std::vector<int64_t>> Generator::complete(const Context& context,
                                                      models::CausalLmImpl& model,
                                                      const Tokens& prompts,
                                                      const std::vector<models::Draw>& draws,
                                                      models::GenerationOptions options) const {
  const ProcessGroup& group = context.group();
  const models::CausalLmOptions& sizes = model.options();
  const int64_t count = std::ssize(draws);
  // Beside the caches, there has to be room for one layer's work on the prompts.
  const int64_t spare =
      cache_bytes(context, sizes, count, prompts.longest() + options.max_new_tokens) +
      (std::min(count, batch_size_) * prompts.longest() * 16 * (sizes.intermediate + sizes.hidden));
  const Scope whole = unshards_ ? unshard(group, model, spare) : nullptr;
  const Scope back_to_mode(
      nullptr, [&model, training = model.is_training()](void*) { model.train(training); });
  model.eval();
  options.on_any_rank = [&](bool goes_on) { return group.any(goes_on); };

  std::vector<std::vector<int64_t>> completions;
  for (int64_t first = 0; group.any(first < count); first += batch_size_) {
    std::vector<models::Draw> part(draws.begin() + std::min(first, count),
                                   draws.begin() + std::min(first + batch_size_, count));
    data::Request request;
    for (models::Draw& draw : part) {
      if (request.indices.empty() || request.indices.back() != draw.prompt)
        request.indices.push_back(draw.prompt);
      draw.prompt = std::ssize(request.indices) - 1;
    }
    const data::Batch batch = prompts.load(request);
    if (!batch.unreadable.empty()) throw std::invalid_argument(batch.unreadable[0]);
    std::ranges::move(model.generate(sequences_in_step(group, model, batch), part, options),
                      std::back_inserter(completions));
  }
  return completions;
}

void declare_sampling(Keys& keys, const std::string& section, models::GenerationOptions& options) {
  keys.add(section + ".max_new_tokens", &options.max_new_tokens).at_least(1).at_most(1 << 20);
  keys.add(section + ".min_new_tokens", &options.min_new_tokens).at_least(0);
  keys.add(section + ".temperature", &options.temperature).at_least(0);
  keys.add(section + ".top_k", &options.top_k).at_least(0);
  keys.add(section + ".top_p", &options.top_p).above(0).at_most(1);
  keys.add(section + ".min_p", &options.min_p).at_least(0).at_most(1);
  keys.add(section + ".repetition_penalty", &options.repetition_penalty).above(0);
}

models::Sequences sequences_in_step(const ProcessGroup& group, const models::CausalLmImpl& model,
                                    const data::Batch& batch) {
  models::Sequences sequences = sequences_of(batch);
  sequences.runs_encoder = model.options().vision && group.any(!sequences.images.empty());
  return sequences;
}

}  // namespace lockstep::trainer::language
