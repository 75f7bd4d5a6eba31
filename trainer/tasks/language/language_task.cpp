#include "language_task.h"

#include <fmt/format.h>

#include <lockstep/core/weights.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAdapter = "adapter_model.safetensors";
constexpr const char* kPeftPrefix = "base_model.model.";
constexpr uint64_t kLongestCompanion = uint64_t{1} << 28;
// What else transformers wants to find beside the weights.
constexpr std::array kCompanions{"generation_config.json",
                                 "tokenizer.json",
                                 "tokenizer_config.json",
                                 "tokenizer.model",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "vocab.json",
                                 "merges.txt",
                                 "chat_template.jinja"};

// `first`, and `second` for the names that it lacks.
nn::Weights either(nn::Weights first, nn::Weights second) {
  return [first = std::move(first), second = std::move(second)](const std::string& name) {
    at::Tensor value = first(name);
    return value.defined() ? value : second(name);
  };
}

// Kept in the output from the start, so that a run can resume without its starting weights.
constexpr const char* kCopyOfCompanions = "checkpoints/model";

}  // namespace

void LanguageTask::declare(Keys& keys) {
  keys.add("model.name", &model_name_).one_of({"causal_lm"}).fixed().saved_with_weights();
  keys.add("model.lora.rank", &lora_rank_).at_least(1).at_most(4096).fixed().saved_with_weights();
  keys.add("model.lora.alpha", &lora_alpha_).above(0).fixed().saved_with_weights();
  keys.add("model.lora.targets", &lora_targets_).fixed().saved_with_weights();
  keys.add("model.lora.merge", &lora_merge_);
  keys.add("data.format", &format_).one_of({"jsonl"}).fixed();
}

void LanguageTask::setup(Context& context) {
  context_ = &context;
  const Config& config = context.config();
  if (context.command() == Command::predict)
    config.refuse("task", "predict goes with the task classify. Use eval.");
  if (lora_targets_.empty())
    config.refuse("model.lora.targets", "name a layer, as in [q_proj, v_proj].");
  // Any of LoRA's settings asks for LoRA.
  const bool adapts =
      lora_rank_ || config.is_set("model.lora.alpha") || config.is_set("model.lora.targets");
  const bool saves_whole = !adapts || lora_merge_;
  outputs = {saves_whole ? "model.safetensors" : kAdapter,
             saves_whole ? "config.json" : "adapter_config.json"};
  outputs.insert(outputs.end(), kCompanions.begin(), kCompanions.end());

  const std::optional<fs::path> trained = context.trained_weights(outputs[0]);
  const bool needs_start = pairs_ || (trained ? !saves_whole : adapts || !context.resumes());
  folder_ = find_model_folder(context, needs_start);
  const nn::WithoutStorage later(context.dtype());
  lm_ = models::CausalLm(models::read_causal_lm_config(folder_));
  model = lm_.ptr();
  // A checkpoint will replace these, and random ones would take minutes to draw.
  weights_ = [parameters = model->named_parameters()](const std::string& name) {
    return parameters.contains(name) ? at::zeros({}).expand(parameters[name].sizes())
                                     : at::Tensor();
  };
  if (needs_start) {
    if (!trained) context.note(fmt::format("Weights from {}.", folder_.string()));
    reference_weights = weights_ =
        match_weights(*model, models::open_causal_lm_weights(folder_)).weights;
  }
  if (trained && saves_whole) {
    weights_ =
        match_weights(*model, models::open_causal_lm_weights(trained->parent_path())).weights;
  } else if (adapts) {
    add_adapters(context, trained);
  }
  if (pairs_ && !lora_) reference = (reference_lm_ = models::CausalLm(lm_->options())).ptr();

  const TokenLimits limits{lm_->options().vocabulary, lm_->options().max_positions};
  if (context.trains()) {
    const auto tokens = std::make_shared<Tokens>(context.train_path(), limits, pairs_);
    longest_row_ = tokens->longest();
    train = tokens;
  }
  if (!context.val_path().empty())
    val = std::make_shared<Tokens>(context.val_path(), limits, pairs_);
}

fs::path LanguageTask::find_model_folder(Context& context, bool needs_weights) {
  const auto& start = context.config().get<std::optional<fs::path>>("model.weights");
  const auto& output = context.config().get<fs::path>("output");
  if (!needs_weights) {
    for (const fs::path& folder : {output / kCopyOfCompanions, output, start.value_or(output)}) {
      if (io::is_there(folder / "config.json")) return folder;
    }
  }
  if (!start)
    context.config().refuse("model.weights", "causal_lm needs the folder of a Hugging Face model.");
  return context.starting_weights();
}

models::LoraOptions LanguageTask::lora_options() const {
  return {lora_rank_.value_or(8), lora_alpha_.value_or(8), lora_targets_};
}

void LanguageTask::add_adapters(Context& context, const std::optional<fs::path>& trained) {
  try {
    lora_.emplace(*model, lora_options());
  } catch (const std::invalid_argument& error) {
    context.config().refuse("model.lora.targets", error.what());
  }
  adapters = {"*.lora_*"};
  if (!trained) {
    weights_ = either(weights_, nn::seeded_weights(*model, context.seed()));
    return;
  }
  weights_ = either(weights_, [file = io::open_safetensors(*trained)](const std::string& name) {
    return file.at(kPeftPrefix + name).read();
  });
}

at::Tensor LanguageTask::log_probs(const data::Batch& batch) {
  return lm_->log_probs(batch["input"], batch["labels"]);
}

at::Tensor LanguageTask::reference_log_probs(const data::Batch& batch) {
  const at::NoGradGuard no_grad;
  const Scope without_adapters = lora_ ? lora_->disable() : nullptr;
  return (lora_ ? lm_ : reference_lm_)->log_probs(batch["input"], batch["labels"]);
}

void LanguageTask::save(const ProcessGroup& group, const fs::path& folder,
                        const io::Metadata& metadata) {
  const bool adapter = lora_ && !lora_merge_;
  std::map<std::string, at::Tensor> tensors;
  for (const auto& item : model->named_parameters()) {
    const bool of_adapter = item.key().find(".lora_") != std::string::npos;
    if (of_adapter != adapter || (lm_->options().tied_embeddings && item.key() == "lm_head.weight"))
      continue;
    tensors.emplace((adapter ? kPeftPrefix : "") + item.key(), item.value());
  }
  group.on_rank_zero([&] { write_companions(folder); });
  io::Metadata own = metadata;
  std::erase_if(
      own, [&](const auto& entry) { return !adapter && entry.first.starts_with("model.lora."); });
  save_weights(group, tensors, folder / outputs[0], own,
               [&](const std::string& name) { return merged(group, name, tensors.at(name)); });
}

void LanguageTask::checkpoint(Archive& archive) {
  const fs::path copy = context_->config().get<fs::path>("output") / kCopyOfCompanions;
  if (archive.loading() || context_->group().rank() != 0 || std::exchange(has_copied_, true))
    return;
  io::create_folder(copy);
  write_companions(copy);
}

at::Tensor LanguageTask::merged(const ProcessGroup& group, const std::string& name,
                                const at::Tensor& parameter) const {
  at::Tensor whole = whole_parameter(group, parameter);
  const std::string layer = name.substr(0, name.rfind('.'));
  if (!lora_ || !name.ends_with(".weight") || !lora_->layers().contains(layer)) return whole;
  const auto parts = lora_->layers().at(layer)->named_parameters();
  const at::Tensor down = whole_parameter(group, parts["lora_A.weight"]).to(at::kFloat);
  const at::Tensor up = whole_parameter(group, parts["lora_B.weight"]).to(at::kFloat);
  return at::addmm(whole.to(at::kFloat), up, down, 1, lora_->scale());
}

void LanguageTask::write_companions(const fs::path& folder) const {
  for (const char* name : kCompanions) {
    if (io::is_there(folder_ / name))
      io::write_file(folder / name, io::InputFile(folder_ / name).read_all(kLongestCompanion));
  }
  io::Json config;
  if (lora_ && !lora_merge_) {
    const models::LoraOptions lora = lora_options();
    config = {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"r", lora.rank},
              {"lora_alpha", lora.alpha},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"target_modules", lora.targets},
              {"base_model_name_or_path", fs::absolute(folder_).string()}};
    if (std::ranges::count(lora.targets, "all-linear") > 0) config["target_modules"] = "all-linear";
  } else {
    config = io::parse_json(io::InputFile(folder_ / "config.json").read_all(kLongestCompanion));
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config.contains(key))
        config[key] = context_->dtype() == at::kBFloat16 ? "bfloat16" : "float32";
    }
  }
  io::write_file(folder / outputs[1], io::to_text(config, 2) + "\n");
}

// Counted from what each layer's operators keep. Measuring would take a forward of the model.
std::optional<int64_t> LanguageTask::activation_bytes(int64_t rows) const {
  const Config& config = context_->config();
  const auto& o = lm_->options();
  const int64_t tokens = rows * longest_row_ * (pairs_ ? 2 : 1);
  const int64_t narrow =
      context_->dtype() == at::kFloat && config.get<std::string>("train.precision") == "fp32" ? 4
                                                                                              : 2;
  const int64_t layer =
      tokens * ((narrow * ((4 * o.hidden) + (4 * o.heads * o.head_dim) + (4 * o.intermediate))) +
                (8 * o.hidden));
  return config.get<bool>("train.activation_checkpointing")
             ? layer + (o.layers * tokens * o.hidden * 4)
             : layer * o.layers;
}

std::string LanguageTask::describe_data() const {
  return fmt::format("The longest training row has {} tokens.\n", longest_row_);
}

}  // namespace lockstep::trainer::language
