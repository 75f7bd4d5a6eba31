#pragma once

#include <lockstep/trainer/tasks/language/text_data.h>

namespace lockstep::trainer::language {

/// Makes completions on all ranks at once.
class Generator {
 public:
  void declare(Keys& keys);

  /// Collective. The new tokens for each of this rank's draws, whose `prompt` is a sample of
  /// `prompts`.
  std::vector<std::vector<int64_t>> complete(const Context& context, models::CausalLmImpl& model,
                                             const Tokens& prompts,
                                             const std::vector<models::Draw>& draws,
                                             models::GenerationOptions options) const;

  /// The bytes that the caches take, at most, for so many draws with so many tokens each.
  int64_t cache_bytes(const Context& context, const models::CausalLmOptions& model, int64_t draws,
                      int64_t tokens) const;

 private:
  int64_t batch_size_ = 32;
  bool unshards_ = true;
};

/// Binds SECTION.max_new_tokens, SECTION.temperature and the rest.
void declare_sampling(Keys& keys, const std::string& section, models::GenerationOptions& options);

/// Collective. `sequences_of`, for a model whose encoder all ranks have to enter if one does.
models::Sequences sequences_in_step(const ProcessGroup& group, const models::CausalLmImpl& model,
                                    const data::Batch& batch);

}  // namespace lockstep::trainer::language
