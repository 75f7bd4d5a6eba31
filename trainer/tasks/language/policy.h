#pragma once

#include <lockstep/models/causal_lm.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/language/model_folder.h>

namespace lockstep::trainer::language {

/// The model that is trained, with its adapters, and the one that it started as.
class Policy {
 public:
  void declare(Keys& keys);
  /// Builds the models, and gives them and their outputs to the task.
  void open(Context& context, bool needs_reference, Task& task);

  models::CausalLmImpl& model() const { return *model_.ptr(); }
  const nn::Weights& weights() const { return weights_; }
  /// Where its config lies, and where its tokenizer does.
  const std::filesystem::path& folder() const { return folder_; }
  const std::filesystem::path& tokenizer() const { return tokenizer_; }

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
  void recall_reference(Context& context, Sources& sources);
  void find_folder(Context& context, const std::optional<std::filesystem::path>& base,
                   bool needs_weights);
  void build(Context& context);
  models::LoraOptions lora_options(const std::optional<PeftAdapter>& adapter) const;
  void add_adapters(Context& context, const std::optional<PeftAdapter>& trained,
                    bool needs_reference);
  void add_reference(Task& task, const nn::Weights& base);

  at::Tensor merged(const std::string& name, const at::Tensor& parameter) const;
  io::Json adapter_config() const;
  void set_other_form_aside(const std::filesystem::path& folder) const;
  void write_companions(const std::filesystem::path& folder) const;

  std::string name_;
  std::filesystem::path adapter_path_;
  std::optional<int64_t> rank_;
  std::optional<double> alpha_;
  std::vector<std::string> targets_ = {"q_proj", "v_proj"};
  std::optional<double> dropout_;
  bool merges_ = false;
  std::optional<int64_t> min_pixels_;
  std::optional<int64_t> max_pixels_;

  Context* context_ = nullptr;
  std::filesystem::path folder_;
  std::filesystem::path tokenizer_;
  /// The adapter that the run starts from.
  std::optional<PeftAdapter> start_;
  at::ScalarType dtype_ = at::kFloat;
  bool has_reference_ = false;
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
