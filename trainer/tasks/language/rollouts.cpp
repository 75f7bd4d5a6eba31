#include "rollouts.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer::language {
namespace {

constexpr size_t kCompletionsShown = 8;

// Of the values that are not NaN, along the last dimension. It is NaN for fewer than two.
at::Tensor nan_deviation(const at::Tensor& values) {
  const at::Tensor squares = (values - values.nanmean(-1, true)).square().nansum(-1, true);
  return (squares / (values.isnan().logical_not().sum(-1, true) - 1).clamp_min(0)).sqrt();
}

}  // namespace

void Rollouts::declare(Keys& keys) {
  judge_.declare(keys);
  declare_sampling(keys, "grpo", sampling_);
  keys.add("grpo.num_generations", &group_size_).at_least(2).at_most(1e4);
  keys.add("grpo.scale_rewards", &scale_rewards_).one_of({"group", "batch", "none"});
  keys.add("grpo.log_completions", &logs_completions_);
}

void Rollouts::open(Context& context, Policy& policy, TextData& data, Generator& generator) {
  context_ = &context;
  policy_ = &policy;
  data_ = &data;
  generator_ = &generator;
  if (sampling_.temperature == 0)
    context.config().refuse("grpo.temperature",
                            "at 0 all of a group's completions are the same. Raise it.");
  sampling_.end_tokens = data.end_tokens();
  judge_.open(context, data, policy);
}

bool Rollouts::is_truncated(const Completion& completion) const {
  return std::ranges::count(sampling_.end_tokens, completion.completion_ids.back()) == 0;
}

Rollout Rollouts::make(const data::Batch& share, Step& step) {
  const ProcessGroup& group = context_->group();
  std::vector<int64_t> prompts;
  for (const std::string& text : group.all_gather(io::to_text(io::Json(share.indices))))
    std::ranges::copy(io::parse_json(text).get<std::vector<int64_t>>(),
                      std::back_inserter(prompts));
  const int64_t count = std::ssize(prompts) * group_size_;
  const Share own = share_of(count, group.rank(), group.size());
  Rollout rollout{step.training ? *data_->train : *data_->val, count};
  for (int64_t place = own.begin; place < own.begin + own.size; ++place) {
    const int64_t prompt = prompts[place / group_size_];
    rollout.draws.push_back(
        {prompt, data::mix_seeds({context_->seed(), static_cast<uint64_t>(step.number),
                                  static_cast<uint64_t>(prompt),
                                  static_cast<uint64_t>(place % group_size_)})});
  }
  complete(rollout);
  const bool of_val = !step.training && !context_->val_path().empty();
  const at::Tensor scores =
      judge_.score(rollout.completions, rollout.prompt_texts,
                   of_val ? context_->val_path() : context_->train_path(), step.number);
  weigh(rollout, scores, own, step);
  if (step.training) keep_for_report(rollout, step.number);
  if (step.training && logs_completions_) write_completions(rollout, step.number);
  return rollout;
}

void Rollouts::complete(Rollout& rollout) {
  const auto ids =
      generator_->complete(*context_, policy_->model(), rollout.prompts, rollout.draws, sampling_);
  std::vector<std::vector<int64_t>> prompt_ids;
  std::vector<std::string> columns;
  for (const models::Draw& draw : rollout.draws) {
    const Row row = rollout.prompts.row(draw.prompt);
    prompt_ids.emplace_back(row.sides[0].tokens.begin(), row.sides[0].tokens.end());
    columns.push_back(row.columns);
  }
  const Scope slow = context_->group().slow_section("decoding the completions");
  const std::vector<std::string> texts = data_->decode(ids, judge_.reads_text());
  rollout.prompt_texts = data_->decode(prompt_ids, judge_.reads_text());
  for (size_t row = 0; row < ids.size(); ++row)
    rollout.completions.push_back({prompt_ids[row], ids[row], texts[row], columns[row]});
}

// A completion that no function has scored leaves its group's baseline, and has no advantage.
void Rollouts::weigh(Rollout& rollout, const at::Tensor& scores, Share own, Step& step) const {
  const at::Tensor rewards = (scores * at::tensor(judge_.weights(), at::kDouble))
                                 .nansum(1)
                                 .masked_fill(scores.isnan().all(1), NAN);
  const at::Tensor groups = rewards.view({rewards.size(0) / group_size_, group_size_});
  const at::Tensor deviations = nan_deviation(groups).expand_as(groups);
  at::Tensor advantages = groups - groups.nanmean(1, true);
  if (scale_rewards_ != "none")
    advantages /= (scale_rewards_ == "group" ? deviations : nan_deviation(rewards)) + 1e-4;
  const auto own_part = [&](const at::Tensor& all) {
    return all.flatten().narrow(0, own.begin, own.size);
  };
  rollout.rewards = own_part(rewards);
  rollout.advantages = own_part(advantages.nan_to_num(0));

  const auto log = [&](const std::string& name, const at::Tensor& values) {
    step.means[name].add(values.nansum().item<double>(),
                         values.isnan().logical_not().sum().item<int64_t>());
  };
  log("reward", rollout.rewards);
  log("reward_std", own_part(deviations));
  for (int64_t function = 0; function < scores.size(1); ++function)
    log("rewards/" + judge_.names()[function], own_part(scores.select(1, function)));
  double tokens = 0;
  for (const Completion& each : rollout.completions)
    tokens += static_cast<double>(each.completion_ids.size());
  step.means["completion_length"].add(tokens, own.size);
  step.means["truncated"].add(
      static_cast<double>(std::ranges::count_if(
          rollout.completions, [&](const auto& each) { return is_truncated(each); })),
      own.size);
}

void Rollouts::write_completions(const Rollout& rollout, int64_t step) const {
  std::string lines;
  for (size_t row = 0; row < rollout.draws.size(); ++row) {
    const auto at = static_cast<int64_t>(row);
    lines += io::to_text(io::Json{{"step", step},
                                  {"line", rollout.prompts.row(rollout.draws[row].prompt).line},
                                  {"completion_ids", rollout.completions[row].completion_ids},
                                  {"completion", rollout.completions[row].text},
                                  {"reward", rollout.rewards[at].item<double>()},
                                  {"advantage", rollout.advantages[at].item<double>()}}) +
             '\n';
  }
  std::string all;
  for (const std::string& text : context_->group().all_gather(lines)) all += text;
  const std::filesystem::path folder =
      context_->config().get<std::filesystem::path>("output") / "completions";
  context_->group().on_rank_zero([&] {
    io::create_folder(folder);
    io::write_file(folder / fmt::format("step-{:08}.jsonl", step), all);
  });
}

void Rollouts::keep_for_report(const Rollout& rollout, int64_t step) {
  shown_step_ = step;
  shown_ = {{"prompt", "completion", "reward", "advantage"}};
  for (size_t row = 0; row < std::min(rollout.draws.size(), kCompletionsShown); ++row) {
    const auto at = static_cast<int64_t>(row);
    const bool repeats = row > 0 && rollout.draws[row].prompt == rollout.draws[row - 1].prompt;
    shown_.push_back({repeats ? "" : rollout.prompt_texts[row], rollout.completions[row].text,
                      fmt::format("{:.3g}", rollout.rewards[at].item<double>()),
                      fmt::format("{:.3g}", rollout.advantages[at].item<double>())});
  }
}

void Rollouts::report(Report& report) const {
  if (shown_.size() <= 1) return;
  report.heading(fmt::format("Completions of step {}", shown_step_));
  report.table(shown_);
}

}  // namespace lockstep::trainer::language
