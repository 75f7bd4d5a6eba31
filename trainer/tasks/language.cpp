// Supervised fine-tuning, and direct preference optimisation (Rafailov et al., arXiv 2305.18290).
#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/models/causal_lm.h>
#include <lockstep/models/lora.h>
#include <lockstep/trainer/tasks/task.h>

namespace lockstep::trainer {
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

class Language final : public Task {
 public:
  Language(const Config& config, Command command)
      : config_(config), options_(models::read_causal_lm_config(config.model.weights)) {
    if (command == Command::predict)
      config.refuse("task", "predict goes with the task classify. Use eval.");
    const nn::WithoutStorage later(dtype_named(config.model.dtype));
    lm_ = models::CausalLm(options_);
    options_ = lm_->options();
    model = lm_.ptr();
    start_ = weights =
        match_weights(*model, models::open_causal_lm_weights(config.model.weights)).weights;
    const bool adapts = config.model.lora_rank.has_value();
    const bool whole = !adapts || config.model.lora_merge;
    const bool trained =
        uses_trained(config, command, config.output / (whole ? "model.safetensors" : kAdapter));
    notes.push_back(
        fmt::format("Weights from {}.", (trained ? config.output : config.model.weights).string()));
    if (trained && whole) {
      const io::TensorFile file = models::open_causal_lm_weights(config.output);
      weights = match_weights(*model, file).weights;
      weights_step = step_of(io::open_safetensors(config.output / "model.safetensors"));
    } else if (adapts) {
      add_adapters(trained);
    }
    if (config.task == "dpo" && !lora_) reference_ = models::CausalLm(options_);

    unit = config.task == "dpo" ? "pairs" : "tokens";
    const auto open = config.task == "dpo" ? data::open_dpo : data::open_sft;
    const data::TokenLimits limits{options_.vocabulary, options_.max_positions};
    if (command != Command::eval) train = open(config.data.train, limits);
    if (!config.data.val.empty()) val = open(config.data.val, limits);
  }

  // The reference is read from the starting weights every time, so a resumed run has the same one.
  void place(const ProcessGroup& group, const DataParallelOptions& options) override {
    if (!reference_) return;
    for (const at::Tensor& parameter : reference_->parameters()) parameter.set_requires_grad(false);
    reference_ddp_.emplace(group, *reference_,
                           DataParallelOptions{.sharding = options.sharding, .weights = start_});
  }

  at::Tensor loss_sum(const data::Batch& batch, uint64_t /*seed*/, Scores& scores) override {
    if (config_.task == "sft") return -lm_->log_probs(batch.input, batch.labels).sum();
    at::Tensor reference;
    {
      const at::NoGradGuard no_grad;
      const Scope without_adapters = lora_ ? lora_->disable() : nullptr;
      reference = (lora_ ? lm_ : reference_)->log_probs(batch.input, batch.labels);
    }
    const at::Tensor rewards =
        config_.dpo_beta * (lm_->log_probs(batch.input, batch.labels) - reference).sum(1);
    const at::Tensor margins =
        rewards.narrow(0, 0, batch.count) - rewards.narrow(0, batch.count, batch.count);
    scores["reward_margin"].add(margins, batch.count);
    scores["reward_accuracy"].add(margins > 0, batch.count);
    return -at::log_sigmoid(margins).sum();
  }

  void save(const ProcessGroup& group, const fs::path& folder, int64_t step) override {
    const bool adapter = lora_ && !config_.model.lora_merge;
    std::map<std::string, at::Tensor> tensors;
    for (const auto& item : model->named_parameters()) {
      const bool of_adapter = item.key().find(".lora_") != std::string::npos;
      if (of_adapter != adapter || (options_.tied_embeddings && item.key() == "lm_head.weight"))
        continue;
      tensors.emplace((adapter ? kPeftPrefix : "") + item.key(), item.value());
    }
    save_weights(group, tensors, folder / (adapter ? kAdapter : "model.safetensors"),
                 {{"step", std::to_string(step)}},
                 [&](const std::string& name) { return merged(group, name, tensors.at(name)); });
    group.together([&] {
      if (group.rank() != 0) return;
      adapter ? write_adapter_config(folder) : write_config(folder);
      for (const char* name : kCompanions) {
        const fs::path source = config_.model.weights / name;
        if (exists(source))
          io::write_file(folder / name, io::InputFile(source).read_all(kLongestCompanion));
      }
    });
  }

  // Under LoRA the rest is frozen, and is read from `model.weights` again.
  void checkpoint_model(Archive& archive) override {
    if (!lora_) return Task::checkpoint_model(archive);
    for (auto& item : model->named_parameters()) {
      if (item.key().find(".lora_") != std::string::npos)
        archive.field("model/" + item.key(), item.value());
    }
  }

  // Counted from what each layer's operators keep. Measuring would take a forward of the model.
  int64_t activation_bytes(int64_t rows, c10::Device /*device*/) override {
    const auto& o = options_;
    const int64_t tokens = rows * data::longest_row(*train) * (config_.task == "dpo" ? 2 : 1);
    const int64_t narrow =
        config_.model.dtype == "fp32" && config_.train.precision == "fp32" ? 4 : 2;
    const int64_t layer =
        tokens * ((narrow * ((4 * o.hidden) + (4 * o.heads * o.head_dim) + (4 * o.intermediate))) +
                  (8 * o.hidden));
    return config_.train.activation_checkpointing ? layer + (o.layers * tokens * o.hidden * 4)
                                                  : layer * o.layers;
  }

  int64_t reference_bytes() const override {
    int64_t bytes = 0;
    if (!reference_) return bytes;
    for (const auto& item : reference_->named_parameters()) {
      if (!options_.tied_embeddings || item.key() != "lm_head.weight")
        bytes += static_cast<int64_t>(item.value().nbytes());
    }
    return bytes;
  }

  std::string describe_data() const override {
    return fmt::format("The longest training row has {} tokens.\n", data::longest_row(*train));
  }

 private:
  static int64_t step_of(io::TensorFile file) {
    return std::strtoll(file.metadata["step"].c_str(), nullptr, 10);
  }

  models::LoraOptions lora_options() const {
    const int64_t rank = config_.model.lora_rank.value_or(8);
    return {rank, config_.model.lora_alpha.value_or(8), config_.model.lora_targets};
  }

  void add_adapters(bool trained) {
    try {
      lora_.emplace(*model, lora_options());
    } catch (const std::invalid_argument& error) {
      config_.refuse("model.lora.targets", error.what());
    }
    weights = either(weights, nn::seeded_weights(*model, config_.seed));
    if (!trained) return;
    const io::TensorFile file = io::open_safetensors(config_.output / kAdapter);
    weights_step = step_of(file);
    weights = either(
        start_, [file](const std::string& name) { return file.at(kPeftPrefix + name).read(); });
  }

  at::Tensor merged(const ProcessGroup& group, const std::string& name,
                    const at::Tensor& parameter) const {
    at::Tensor whole = whole_parameter(group, parameter);
    const std::string layer = name.substr(0, name.rfind('.'));
    if (!lora_ || !name.ends_with(".weight") || !lora_->layers().contains(layer)) return whole;
    const auto parts = lora_->layers().at(layer)->named_parameters();
    const at::Tensor down = whole_parameter(group, parts["lora_A.weight"]).to(at::kFloat);
    const at::Tensor up = whole_parameter(group, parts["lora_B.weight"]).to(at::kFloat);
    return at::addmm(whole.to(at::kFloat), up, down, 1, lora_->scale());
  }

  void write_config(const fs::path& folder) const {
    io::Json config = io::parse_json(
        io::InputFile(config_.model.weights / "config.json").read_all(kLongestCompanion));
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config.contains(key))
        config[key] = config_.model.dtype == "bf16" ? "bfloat16" : "float32";
    }
    io::write_file(folder / "config.json", io::to_text(config, 2) + "\n");
  }

  void write_adapter_config(const fs::path& folder) const {
    const models::LoraOptions lora = lora_options();
    io::Json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"r", lora.rank},
                    {"lora_alpha", lora.alpha},
                    {"lora_dropout", 0.0},
                    {"bias", "none"},
                    {"target_modules", lora.targets},
                    {"base_model_name_or_path", fs::absolute(config_.model.weights).string()}};
    if (std::ranges::count(lora.targets, "all-linear") > 0) config["target_modules"] = "all-linear";
    io::write_file(folder / "adapter_config.json", io::to_text(config, 2) + "\n");
  }

  const Config& config_;
  models::CausalLmOptions options_;
  models::CausalLm lm_ = nullptr;
  nn::Weights start_;
  std::optional<models::Lora> lora_;
  models::CausalLm reference_ = nullptr;
  std::optional<DistributedDataParallel> reference_ddp_;
};

}  // namespace

std::unique_ptr<Task> make_language_task(const Config& config, Command command) {
  return std::make_unique<Language>(config, command);
}

}  // namespace lockstep::trainer
