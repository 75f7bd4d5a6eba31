#pragma once

#include <lockstep/models/causal_lm.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/language/model_folder.h>

namespace lockstep::trainer::language {

/// The model that is trained, with its adapters, and the one that it started as.
class Policy {
 public:
  void declare(Keys& keys);
  /// What a task asks of its model.
  struct Needs {
    bool reference = false;
    /// Whether the score means nothing if the model is its own reference.
    bool other_reference = false;
    /// Whether training takes over the dropout that the model's folder names.
    bool dropout = true;
  };

  /// Builds the models, and gives them and their outputs to the task.
  void open(Context& context, const Needs& needs, Task& task);

  models::CausalLmImpl& model() const { return *model_.ptr(); }
  const nn::Weights& weights() const { return weights_; }
  /// Where its config lies, and where its tokenizer does.
  const std::filesystem::path& folder() const { return folder_; }
  const std::filesystem::path& tokenizer() const { return tokenizer_; }
  /// The file of the trained weights if they have one, or else the base's, which may be absent.
  std::filesystem::path generation_config() const;
  std::vector<int64_t> end_tokens() const;
  /// Saved folders name these as end tokens too.
  void add_end_tokens(const std::vector<int64_t>& tokens) { more_end_tokens_ = tokens; }
  /// All that the model's output depends on. It reads pieces of the weights.
  io::Json fingerprint() const;

  /// `CausalLm::log_probs` of the model as it started, without a graph.
  at::Tensor reference_log_probs(const models::Sequences& sequences, const at::Tensor& labels,
                                 double temperature = 1) const;

  /// Collective. Writes a model for transformers, or an adapter for PEFT.
  void save(const std::filesystem::path& folder, const io::Metadata& metadata) const;
  void checkpoint(Archive& archive);

 private:
  /// Kept in the output from the start, so that a run can resume without its starting weights.
  static constexpr const char* kCopyOfCompanions = "checkpoints/model";

  struct Sources {
    /// The model to start from, if `model.weights` is not that.
    std::optional<std::filesystem::path> base;
    /// What a run has made of it: all weights, or an adapter.
    std::optional<std::filesystem::path> whole = {};
    std::optional<PeftAdapter> trained = {};
  };

  std::optional<std::filesystem::path> find_start(Context& context);
  void recall_reference(Context& context);
  void find_folder(Context& context, const std::optional<std::filesystem::path>& base,
                   bool needs_weights);
  void check_base() const;
  void check_reference_is_another() const;
  void check_config(Context& context) const;
  void build(Context& context);
  models::LoraOptions lora_options(const std::optional<PeftAdapter>& adapter) const;
  void add_adapters(Context& context);
  void add_reference(Task& task, const nn::Weights& base);

  at::Tensor merged(const std::string& name, const at::Tensor& parameter) const;
  io::Json adapter_config() const;
  io::Json model_config() const;
  void set_other_form_aside(const std::filesystem::path& folder) const;
  void write_companions(const std::filesystem::path& folder) const;
  void write_templates(const std::filesystem::path& folder) const;
  void write_end_tokens(const std::filesystem::path& folder) const;
  void write_pixel_limits(const std::filesystem::path& folder) const;

  std::string name_;
  std::filesystem::path adapter_path_;
  std::optional<int64_t> rank_;
  std::optional<double> alpha_;
  std::vector<std::string> targets_ = {"q_proj", "v_proj"};
  std::optional<double> dropout_;
  bool merges_ = false;
  bool checks_base_ = true;
  std::optional<int64_t> min_pixels_;
  std::optional<int64_t> max_pixels_;

  Context* context_ = nullptr;
  std::filesystem::path folder_;
  std::filesystem::path tokenizer_;
  /// The adapter that the run starts from.
  std::optional<PeftAdapter> start_;
  at::ScalarType dtype_ = at::kFloat;
  Needs needs_;
  Sources sources_;
  /// Of the model in `folder_`, if an adapter or a reference depends on it.
  std::string base_fingerprint_;
  std::vector<int64_t> more_end_tokens_;
  bool saves_adapter_ = false;
  /// Whether the weights came under the names that transformers has in memory.
  bool has_nested_names_ = false;
  bool has_copied_ = false;
  models::CausalLm model_ = nullptr;
  models::CausalLm reference_ = nullptr;
  std::optional<models::Lora> lora_;
  nn::Weights weights_;
};

}  // namespace lockstep::trainer::language
