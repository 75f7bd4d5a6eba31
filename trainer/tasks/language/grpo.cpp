// Group relative policy optimisation (Shao et al., arXiv 2402.03300), in the forms that TRL has.
#include <lockstep/core/sampler.h>
#include <lockstep/trainer/tasks/language/language_task.h>
#include <lockstep/trainer/tasks/language/rollouts.h>

namespace lockstep::trainer {
namespace language {
namespace {

constexpr int64_t kMostStepsWithoutScores = 20;

class Grpo final : public LanguageTask {
 public:
  explicit Grpo(std::map<std::string, Reward> rewards)
      : LanguageTask(RowKind::prompt), rollouts_(std::move(rewards)) {
    unit = "tokens";
    monitor = {"reward", true};
    defaults.emplace_back("optimizer.lr=1e-6");
  }

  void declare(Keys& keys) override {
    LanguageTask::declare(keys);
    rollouts_.declare(keys);
    keys.add("grpo.beta", &beta_).at_least(0);
    keys.add("grpo.use_bias_correction_kl", &corrects_kl_);
    keys.add("grpo.loss_type", &loss_type_).one_of({"dapo", "grpo", "dr_grpo", "bnpo"});
    keys.add("grpo.mask_truncated_completions", &masks_truncated_);
  }

  void setup(Context& context) override {
    LanguageTask::setup(context);
    if (!scores()) return;
    rollouts_.open(context, policy_, data_, generator_);
    outputs.emplace_back("completions");
    make_micro_batches = [this](const data::Batch& share, Step& step) {
      const Rollout rollout = rollouts_.make(share, step);
      if (step.training) watch_for_lessons(rollout, step.number);
      return micro_batches(rollout);
    };
  }

  Loss loss(const data::Batch& batch, Step& step) override {
    const models::Sequences rows = sequences(batch);
    const at::Tensor& labels = batch["labels"];
    const double temperature = rollouts_.sampling().temperature;
    const at::Tensor of_reference =
        beta_ > 0 ? policy_.reference_log_probs(rows, labels, temperature) : at::Tensor();
    const at::Tensor of_policy = policy_.model().log_probs(rows, labels, temperature);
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
      return {sum, tokens, sequences * static_cast<double>(rollouts_.sampling().max_new_tokens)};
    if (loss_type_ == "bnpo")
      return {sum / std::max<int64_t>(tokens, 1), tokens, std::min(sequences, 1.0)};
    return {sum, tokens};
  }

  void save(const ProcessGroup& group, const std::filesystem::path& folder,
            const io::Metadata& metadata) override {
    if (context_->trains()) require_scores();
    if (context_->trains() && !has_learnt_) {
      context_->note(
          "warning: so far no completion that counts has scored above or below the others of its "
          "group, so the rewards have taught the model nothing. Check the rewards, and whether "
          "grpo.max_new_tokens cuts the completions short.");
    }
    LanguageTask::save(group, folder, metadata);
  }

  void checkpoint(Archive& archive) override {
    LanguageTask::checkpoint(archive);
    // A run that is older than these fields gets the benefit of the doubt.
    for (const auto& [name, flag] :
         {std::pair{"has_scores", &has_scores_}, std::pair{"has_learnt", &has_learnt_}}) {
      if (!archive.loading() || archive.has(name)) {
        archive.field(name, *flag);
      } else {
        *flag = true;
      }
    }
  }

  void report(Report& report) const override { rollouts_.report(report); }

  std::optional<int64_t> activation_bytes(int64_t rows) const override {
    const Config& config = context_->config();
    const int64_t own = share_of(config.get<int64_t>("train.batch_size") * rollouts_.group_size(),
                                 0, context_->group().size())
                            .size;
    const int64_t at_once = config.is_set("train.micro_batch_size") ? std::min(rows, own) : own;
    const int64_t tokens = data_.train->longest() + rollouts_.sampling().max_new_tokens;
    return std::max(bytes_for(at_once * tokens, at_once * data_.train->most_of_images()),
                    generator_.cache_bytes(*context_, policy_.model().options(), own, tokens));
  }

 private:
  bool needs_reference() const override { return beta_ > 0; }

  bool counts(const Completion& completion) const {
    return !masks_truncated_ || !rollouts_.is_truncated(completion);
  }

  void watch_for_lessons(const Rollout& rollout, int64_t step) {
    if (has_learnt_) return;
    bool teaches = false;
    for (int64_t row = 0; row < std::ssize(rollout.completions); ++row)
      teaches |= counts(rollout.completions[row]) && rollout.advantages[row].item<double>() != 0;
    has_learnt_ = context_->group().any(teaches);
    has_scores_ |= context_->group().any(!rollout.rewards.isnan().all().item<bool>());
    if (step >= kMostStepsWithoutScores) require_scores();
  }

  void require_scores() const {
    context_->group().together([&] {
      if (has_scores_) return;
      context_->config().refuse(
          "grpo.rewards",
          "no completion has got a score, so the model has learnt nothing. Return a number, such "
          "as 0 for a wrong answer, in place of None or NaN, and start afresh in another output.");
    });
  }

  std::vector<data::Batch> micro_batches(const Rollout& rollout) const {
    const int64_t largest =
        std::max<int64_t>(share_of(rollout.on_all_ranks, 0, context_->group().size()).size, 1);
    const int64_t limit =
        context_->config().get<std::optional<int64_t>>("train.micro_batch_size").value_or(largest);
    const auto parts = static_cast<int>((largest + limit - 1) / limit);
    std::vector<data::Batch> batches;
    for (int part = 0; part < parts; ++part)
      batches.push_back(micro_batch(rollout, share_of(std::ssize(rollout.draws), part, parts)));
    return batches;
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
      const bool is_target = counts(rollout.completions[row]);
      labels.insert(labels.end(), is_target ? prompt.lengths[0] : all.lengths.back(), kIgnored);
      shares.resize(labels.size());
      if (is_target) labels.insert(labels.end(), ids.begin(), ids.end());
      shares.resize(labels.size(), loss_type_ == "grpo" ? 1 / static_cast<float>(ids.size()) : 1);
      advantages.resize(labels.size(), rollout.advantages[row].item<float>());
    }
    all.tokens = at::cat(tokens);
    data::Batch batch = batch_of(all, at::tensor(labels, at::kLong));
    for (int64_t row = part.begin; row < part.begin + part.size; ++row)
      batch.indices.push_back(rollout.draws[row].prompt);
    batch.tensors["advantages"] = context_->group().to_device(at::tensor(advantages, at::kFloat));
    batch.tensors["shares"] = context_->group().to_device(at::tensor(shares, at::kFloat));
    return batch;
  }

  Rollouts rollouts_;
  double beta_ = 0;
  bool corrects_kl_ = true;
  std::string loss_type_ = "dapo";
  bool masks_truncated_ = false;
  /// Whether any completion of the run has had a score, and any an advantage that counted.
  bool has_scores_ = false;
  bool has_learnt_ = false;
};

}  // namespace
}  // namespace language

void register_rewards(Trainer& trainer, const std::map<std::string, Reward>& rewards) {
  trainer.register_task<language::Grpo>("grpo", rewards);
}

}  // namespace lockstep::trainer
