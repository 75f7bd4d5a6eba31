#include "language_task.h"

#include <ranges>

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer::language {

LanguageTask::LanguageTask(RowKind kind) : kind_(kind) {
  commands.insert({Command::generate, Command::merge});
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
  policy_.open(context, scores() && needs_reference(), *this);
  if (context.command() == Command::merge) return;
  if (context.command() != Command::generate) prompt_.reset();
  if (prompt_) {
    data_.open_prompt(context, policy_, *prompt_, images_);
  } else {
    data_.open(context, policy_, kind_, !scores());
  }
  train = data_.train;
  val = data_.val;
  if (!val && context.command() == Command::generate)
    context.config().refuse(
        "generate.prompt",
        "it is not set. Give the user's turn here, or a file of prompts in data.val.");
}

void LanguageTask::predict(const data::Batch& batch, const std::filesystem::path& /*folder*/) {
  std::vector<models::Draw> draws;
  for (const int64_t index : batch.indices)
    draws.push_back({index, data::mix_seeds({context_->seed(), static_cast<uint64_t>(index)})});
  sampling_.end_tokens = data_.end_tokens();
  const auto completions =
      generator_.complete(*context_, policy_.model(), *data_.val, draws, sampling_);
  for (size_t row = 0; row < draws.size(); ++row) generated_[draws[row].prompt] = completions[row];
}

std::string LanguageTask::finish_predictions(const ProcessGroup& group,
                                             const std::filesystem::path& folder) {
  for (const std::string& text : group.all_gather(io::to_text(io::Json(generated_))))
    generated_.merge(io::parse_json(text).get<decltype(generated_)>());
  std::string said;
  group.on_rank_zero([&] {
    const auto ids = std::views::values(generated_);
    const std::vector<std::string> texts = data_.decode({ids.begin(), ids.end()}, data_.is_text());
    if (prompt_) {
      said = texts.at(0);
      return;
    }
    std::string lines;
    auto text = texts.begin();
    for (const auto& [index, completion] : generated_) {
      io::Json line{{"line", data_.val->row(index).line}, {"completion_ids", completion}};
      if (data_.is_text()) line["completion"] = *text++;
      lines += io::to_text(line) + '\n';
    }
    io::create_folder(folder);
    io::write_file(folder / "generations.jsonl", lines);
    said = fmt::format("Wrote {} completions to {}.", texts.size(),
                       (folder / "generations.jsonl").string());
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
