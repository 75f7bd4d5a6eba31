#pragma once

#include <optional>

#include <lockstep/export.h>
#include <lockstep/trainer/trainer.h>

namespace lockstep::trainer {

/// What the model has answered to one prompt, in `task: grpo`.
struct Completion {
  std::vector<int64_t> prompt_ids;
  std::vector<int64_t> completion_ids;
  /// Without special tokens. With token ids as data and no reward in Python, it lists the ids.
  std::string text;
  /// The row of the data, as a JSON object.
  std::string row;
};

/// It returns nothing for a completion that it does not apply to.
using Reward = std::function<std::optional<double>(const Completion&)>;

/// Lets `grpo.rewards` name these functions, beside those in Python. Call it once, with all of
/// them.
LOCKSTEP_API void register_rewards(Trainer& trainer, const std::map<std::string, Reward>& rewards);

}  // namespace lockstep::trainer
