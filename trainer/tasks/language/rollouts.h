#pragma once

#include <lockstep/core/sampler.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/language/generator.h>
#include <lockstep/trainer/tasks/language/judge.h>

namespace lockstep::trainer::language {

/// This rank's completions of a step.
struct Rollout {
  const Tokens& prompts;
  /// The number of the step's completions.
  int64_t on_all_ranks = 0;
  std::vector<models::Draw> draws = {};
  std::vector<Completion> completions = {};
  std::vector<std::string> prompt_texts = {};
  /// fp64, with one for each completion.
  at::Tensor rewards = {};
  at::Tensor advantages = {};
};

/// Samples a group of completions for each prompt, and compares their rewards within the group.
class Rollouts {
 public:
  explicit Rollouts(std::map<std::string, Reward> rewards) : judge_(std::move(rewards)) {}

  void declare(Keys& keys);
  void open(Context& context, Policy& policy, TextData& data, Generator& generator);

  /// Collective. The ranks share out the completions and not the prompts, so a group may span
  /// several ranks.
  Rollout make(const data::Batch& share, Step& step);

  /// Shows a few completions of the last step.
  void report(Report& report) const;

  const models::GenerationOptions& sampling() const { return sampling_; }
  int64_t group_size() const { return group_size_; }
  bool is_truncated(const Completion& completion) const;

 private:
  void complete(Rollout& rollout);
  void weigh(Rollout& rollout, const at::Tensor& scores, Share own, Step& step) const;
  void write_completions(const Rollout& rollout, int64_t step) const;
  void keep_for_report(const Rollout& rollout, int64_t step);

  Judge judge_;
  models::GenerationOptions sampling_{.max_new_tokens = 512, .temperature = 1};
  int64_t group_size_ = 8;
  std::string scale_rewards_ = "group";
  bool logs_completions_ = false;

  Context* context_ = nullptr;
  Policy* policy_ = nullptr;
  TextData* data_ = nullptr;
  Generator* generator_ = nullptr;

  int64_t shown_step_ = 0;
  std::vector<std::vector<std::string>> shown_;
};

}  // namespace lockstep::trainer::language
