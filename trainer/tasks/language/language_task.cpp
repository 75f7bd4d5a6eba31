#include "language_task.h"

#include <fmt/format.h>

#include <lockstep/trainer/tasks/language/generation_config.h>

namespace lockstep::trainer::language {

LanguageTask::LanguageTask(RowKind kind) : kind_(kind) {
  commands.insert({Command::generate, Command::merge});
  // These are TRL's, and so is the rate that each task adds.
  defaults = {"train.clip_norm=1", "schedule.name=linear", "optimizer.decay_vectors=false"};
}

void LanguageTask::declare(Keys& keys) {
  policy_.declare(keys);
  data_.declare(keys, kind_);
  generator_.declare(keys);
  declare_sampling(keys, "generate", sampling_);
  keys.add("generate.prompt", &prompt_);
  keys.add("generate.images", &images_);
}

void LanguageTask::setup(Context& context) {
  context_ = &context;
  policy_.open(context, scores() ? needs() : Policy::Needs(), *this);
  if (context.command() == Command::merge) return;
  if (context.command() != Command::generate) prompt_.reset();
  if (prompt_) {
    data_.open_prompt(context, policy_, *prompt_, images_);
  } else {
    data_.open(context, policy_, kind_, !scores());
  }
  train = data_.train;
  val = data_.val;
  policy_.add_end_tokens(data_.end_tokens());
  if (context.command() == Command::generate) prepare_to_generate(context);
}

void LanguageTask::prepare_to_generate(Context& context) {
  const Config& config = context.config();
  if (!val)
    config.refuse("generate.prompt",
                  "it is not set. Give the user's turn here, or a file of prompts in data.val.");
  take_generation_config(context, policy_, sampling_);
  if (prompt_ || context.group().rank() != 0) return;
  const models::GenerationOptions& o = sampling_;
  const io::Json job{policy_.fingerprint(),
                     context.seed(),
                     config.get<std::string>("train.precision"),
                     o.max_new_tokens,
                     o.min_new_tokens,
                     o.end_tokens,
                     o.temperature,
                     o.top_k,
                     o.top_p,
                     o.min_p,
                     o.repetition_penalty};
  generations_.emplace(context, data_, io::to_text(job));
}

void LanguageTask::predict(const data::Batch& batch, const std::filesystem::path& /*folder*/) {
  const ProcessGroup& group = context_->group();
  if (!first_open_) first_open_ = group.reduce(generations_ ? generations_->next_sample() : 0);
  std::vector<models::Draw> draws;
  for (const int64_t index : batch.indices) {
    if (index >= *first_open_)
      draws.push_back({index, data::mix_seeds({context_->seed(), static_cast<uint64_t>(index)})});
  }
  if (group.any(!draws.empty())) {
    const auto completions =
        generator_.complete(*context_, policy_.model(), *data_.val, draws, sampling_);
    Completions own;
    for (size_t row = 0; row < draws.size(); ++row) own[draws[row].prompt] = completions[row];
    for (const std::string& text : group.all_gather(io::to_text(io::Json(own))))
      unwritten_.merge(io::parse_json(text).get<Completions>());
  }
  // Only a whole step is sure to continue the file in the order of the prompts.
  if (prompt_ || !batch.ends_step || unwritten_.empty()) return;
  group.on_rank_zero([&] { generations_->append(unwritten_); });
  unwritten_.clear();
}

std::string LanguageTask::finish_predictions(const ProcessGroup& group,
                                             const std::filesystem::path& /*folder*/) {
  std::string said;
  group.on_rank_zero([&] {
    said =
        prompt_ ? data_.decode({unwritten_.at(0)}, data_.is_text()).at(0) : generations_->summary();
  });
  return said;
}

void LanguageTask::save(const ProcessGroup& /*group*/, const std::filesystem::path& folder,
                        const io::Metadata& metadata) {
  policy_.save(folder, metadata);
}

// Counted from what each layer's operators keep. Measuring would take a forward of the model.
int64_t LanguageTask::bytes_for(int64_t tokens, int64_t of_images) const {
  const Config& config = context_->config();
  const int64_t narrow =
      context_->dtype() == at::kFloat && config.get<std::string>("train.precision") == "fp32" ? 4
                                                                                              : 2;
  const auto stack = [&](int64_t rows, int64_t layers, int64_t hidden, int64_t attention,
                         int64_t intermediate) {
    const int64_t layer =
        rows * ((narrow * 4 * (hidden + attention + intermediate)) + (8 * hidden));
    return config.get<bool>("train.activation_checkpointing") ? layer + (layers * rows * hidden * 4)
                                                              : layer * layers;
  };
  const auto& o = policy_.model().options();
  const int64_t of_text = stack(tokens, o.layers, o.hidden, o.heads * o.head_dim, o.intermediate);
  if (!o.vision) return of_text;
  const models::VisionOptions& v = *o.vision;
  return of_text +
         stack(of_images * v.merge * v.merge, v.layers, v.hidden, v.hidden, v.intermediate);
}

std::optional<int64_t> LanguageTask::activation_bytes(int64_t rows) const {
  const int64_t sequences = rows * (kind_ == RowKind::pair ? 2 : 1);
  return bytes_for(sequences * data_.train->longest(), sequences * data_.train->most_of_images());
}

std::string LanguageTask::describe_data() const {
  std::string text;
  context_->group().on_rank_zero([&] { text = data_.show_row(); });
  return fmt::format("The longest training row has {} tokens.\n\n{}", data_.train->longest(), text);
}

at::Tensor sum_by_sequence(const at::Tensor& values, const std::vector<int64_t>& lengths) {
  if (lengths.empty()) return values;
  std::vector<at::Tensor> sums;
  for (const at::Tensor& part : values.split_with_sizes(lengths)) sums.push_back(part.sum());
  return at::stack(sums);
}

}  // namespace lockstep::trainer::language
