// Group relative policy optimisation (Shao et al., arXiv 2402.03300), in the forms that TRL has.
#include <fmt/format.h>

#include <lockstep/core/sampler.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/judge.h>
#include <lockstep/trainer/tasks/language/language_task.h>

namespace lockstep::trainer {
namespace language {
namespace {

constexpr size_t kCompletionsShown = 8;

// Of the values that are not NaN, along the last dimension. It is NaN for fewer than two.
at::Tensor nan_deviation(const at::Tensor& values) {
  const at::Tensor squares = (values - values.nanmean(-1, true)).square().nansum(-1, true);
  return (squares / (values.isnan().logical_not().sum(-1, true) - 1).clamp_min(0)).sqrt();
}

class Grpo final : public LanguageTask {
 public:
  explicit Grpo(std::map<std::string, Reward> rewards)
      : LanguageTask(RowKind::prompt), judge_(std::move(rewards)) {
    unit = "tokens";
    monitor = {"reward", true};
    defaults = {"optimizer.lr=1e-6"};
  }

  void declare(Keys& keys) override {
    LanguageTask::declare(keys);
    judge_.declare(keys);
    declare_sampling(keys, "grpo", sampling_);
    keys.add("grpo.num_generations", &group_size_).at_least(2).at_most(1e4);
    keys.add("grpo.beta", &beta_).at_least(0);
    keys.add("grpo.use_bias_correction_kl", &corrects_kl_);
    keys.add("grpo.loss_type", &loss_type_).one_of({"dapo", "grpo", "dr_grpo", "bnpo"});
    keys.add("grpo.scale_rewards", &scale_rewards_).one_of({"group", "batch", "none"});
    keys.add("grpo.mask_truncated_completions", &masks_truncated_);
    keys.add("grpo.log_completions", &logs_completions_);
  }

  void setup(Context& context) override {
    LanguageTask::setup(context);
    if (!scores()) return;
    if (sampling_.temperature == 0)
      context.config().refuse("grpo.temperature",
                              "at 0 all of a group's completions are the same. Raise it.");
    sampling_.end_tokens = data_.end_tokens();
    judge_.open(context, data_, policy_);
    outputs.emplace_back("completions");
    make_micro_batches = [this](const data::Batch& share, Step& step) {
      return roll_out(share, step);
    };
  }

  Loss loss(const data::Batch& batch, Step& step) override {
    const models::Sequences rows = sequences(batch);
    const at::Tensor& labels = batch["labels"];
    const at::Tensor of_reference =
        beta_ > 0 ? policy_.reference_log_probs(rows, labels, sampling_.temperature) : at::Tensor();
    const at::Tensor of_policy = policy_.model().log_probs(rows, labels, sampling_.temperature);
    // The completions are this very policy's, so PPO's ratio is 1 and is never clipped. It still
    // carries the gradient.
    const at::Tensor ratio = (of_policy - of_policy.detach()).exp();
    at::Tensor terms = -ratio * batch["advantages"];
    const int64_t tokens = (labels != kIgnored).sum().item<int64_t>();
    if (beta_ > 0) {
      const at::Tensor gap = of_reference - of_policy;
      const at::Tensor kl = gap.expm1() - gap;
      step.means["kl"].add(kl, tokens);
      terms = terms + beta_ * (corrects_kl_ ? kl * ratio : kl);
    }
    const at::Tensor sum = (terms * batch["shares"]).sum();
    const auto sequences = static_cast<double>(rows.lengths.size());
    if (loss_type_ == "grpo") return {sum, tokens, sequences};
    if (loss_type_ == "dr_grpo")
      return {sum, tokens, sequences * static_cast<double>(sampling_.max_new_tokens)};
    if (loss_type_ == "bnpo")
      return {sum / std::max<int64_t>(tokens, 1), tokens, std::min(sequences, 1.0)};
    return {sum, tokens};
  }

  void report(Report& report) const override {
    if (shown_.size() <= 1) return;
    report.heading(fmt::format("Completions of step {}", shown_step_));
    report.table(shown_);
  }

  std::optional<int64_t> activation_bytes(int64_t rows) const override {
    const Config& config = context_->config();
    const int64_t own =
        share_of(config.get<int64_t>("train.batch_size") * group_size_, 0, context_->group().size())
            .size;
    const int64_t at_once = config.is_set("train.micro_batch_size") ? std::min(rows, own) : own;
    const int64_t tokens = data_.train->longest() + sampling_.max_new_tokens;
    return std::max(bytes_for(at_once * tokens, at_once * data_.train->most_of_images()),
                    generator_.cache_bytes(*context_, policy_.model().options(), own, tokens));
  }

 private:
  /// This rank's completions of a step.
  struct Rollout {
    const Tokens& prompts;
    std::vector<models::Draw> draws = {};
    std::vector<Completion> completions = {};
    std::vector<std::string> prompt_texts = {};
    /// fp64, with one for each.
    at::Tensor rewards = {};
    at::Tensor advantages = {};
  };

  bool needs_reference() const override { return beta_ > 0; }

  bool is_truncated(const Completion& completion) const {
    return std::ranges::count(sampling_.end_tokens, completion.completion_ids.back()) == 0;
  }

  // The ranks share out the completions and not the prompts, so a group may span several.
  std::vector<data::Batch> roll_out(const data::Batch& share, Step& step) {
    const ProcessGroup& group = context_->group();
    std::vector<int64_t> prompts;
    for (const std::string& text : group.all_gather(io::to_text(io::Json(share.indices))))
      std::ranges::copy(io::parse_json(text).get<std::vector<int64_t>>(),
                        std::back_inserter(prompts));
    const int64_t count = std::ssize(prompts) * group_size_;
    const Share own = share_of(count, group.rank(), group.size());
    Rollout rollout{step.training ? *data_.train : *data_.val};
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

    const int64_t largest = std::max<int64_t>(share_of(count, 0, group.size()).size, 1);
    const int64_t limit =
        context_->config().get<std::optional<int64_t>>("train.micro_batch_size").value_or(largest);
    const auto parts = static_cast<int>((largest + limit - 1) / limit);
    std::vector<data::Batch> batches;
    for (int part = 0; part < parts; ++part)
      batches.push_back(micro_batch(rollout, share_of(own.size, part, parts)));
    return batches;
  }

  void complete(Rollout& rollout) {
    const auto ids =
        generator_.complete(*context_, policy_.model(), rollout.prompts, rollout.draws, sampling_);
    std::vector<std::vector<int64_t>> prompt_ids;
    for (const models::Draw& draw : rollout.draws) {
      const std::vector<int32_t>& tokens = rollout.prompts.row(draw.prompt).sides[0].tokens;
      prompt_ids.emplace_back(tokens.begin(), tokens.end());
    }
    const Scope slow = context_->group().slow_section("decoding the completions");
    const std::vector<std::string> texts = data_.decode(ids, judge_.reads_text());
    rollout.prompt_texts = data_.decode(prompt_ids, judge_.reads_text());
    for (size_t row = 0; row < ids.size(); ++row)
      rollout.completions.push_back({prompt_ids[row], ids[row], texts[row],
                                     rollout.prompts.row(rollout.draws[row].prompt).columns});
  }

  // A completion that no function has scored leaves its group's baseline, and has no advantage.
  void weigh(Rollout& rollout, const at::Tensor& scores, Share own, Step& step) const {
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

  void write_completions(const Rollout& rollout, int64_t step) const {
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

  void keep_for_report(const Rollout& rollout, int64_t step) {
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

  // Beside the sequences it has each token's advantage, and the token's share of the loss.
  data::Batch micro_batch(const Rollout& rollout, Share part) const {
    models::Sequences all;
    std::vector<at::Tensor> tokens{at::empty({0}, at::kLong)};
    std::vector<int64_t> labels;
    std::vector<float> advantages;
    std::vector<float> shares;
    models::Sequences prompt;
    for (int64_t row = part.begin; row < part.begin + part.size; ++row) {
      if (row == part.begin || rollout.draws[row].prompt != rollout.draws[row - 1].prompt)
        prompt = sequences_of(rollout.prompts.load({{rollout.draws[row].prompt}}));
      const std::vector<int64_t>& ids = rollout.completions[row].completion_ids;
      all.lengths.push_back(prompt.lengths.at(0) + std::ssize(ids));
      all.images.insert(all.images.end(), prompt.images.begin(), prompt.images.end());
      tokens.insert(tokens.end(), {prompt.tokens, at::tensor(ids)});
      const bool counts = !masks_truncated_ || !is_truncated(rollout.completions[row]);
      labels.insert(labels.end(), counts ? prompt.lengths[0] : all.lengths.back(), kIgnored);
      shares.resize(labels.size());
      if (counts) labels.insert(labels.end(), ids.begin(), ids.end());
      shares.resize(labels.size(), loss_type_ == "grpo" ? 1 / static_cast<float>(ids.size()) : 1);
      advantages.resize(labels.size(), rollout.advantages[row].item<float>());
    }
    all.tokens = at::cat(tokens);
    data::Batch batch = batch_of(all, at::tensor(labels, at::kLong));
    batch.tensors["advantages"] = context_->group().to_device(at::tensor(advantages, at::kFloat));
    batch.tensors["shares"] = context_->group().to_device(at::tensor(shares, at::kFloat));
    return batch;
  }

  Judge judge_;
  models::GenerationOptions sampling_{.max_new_tokens = 512, .temperature = 1};
  int64_t group_size_ = 8;
  double beta_ = 0;
  bool corrects_kl_ = true;
  std::string loss_type_ = "dapo";
  std::string scale_rewards_ = "group";
  bool masks_truncated_ = false;
  bool logs_completions_ = false;

  int64_t shown_step_ = 0;
  std::vector<std::vector<std::string>> shown_;
};

}  // namespace
}  // namespace language

void register_rewards(Trainer& trainer, const std::map<std::string, Reward>& rewards) {
  trainer.register_task<language::Grpo>("grpo", rewards);
}

}  // namespace lockstep::trainer
