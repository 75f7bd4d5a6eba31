#pragma once

#include <lockstep/models/causal_lm.h>
#include <lockstep/models/lora.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/language/tokens.h>

namespace lockstep::trainer::language {

/// What the tasks share: a model from a Hugging Face folder, its adapters, and saving them as
/// transformers and PEFT read them.
class LanguageTask : public Task {
 public:
  void declare(Keys& keys) override;
  void setup(Context& context) override;
  nn::Weights weights(Context& /*context*/) override { return weights_; }
  void save(const ProcessGroup& group, const std::filesystem::path& folder,
            const io::Metadata& metadata) override;
  void checkpoint(Archive& archive) override;
  std::optional<int64_t> activation_bytes(int64_t rows) const override;
  std::string describe_data() const override;

 protected:
  /// With `pairs`, a sample is two rows, and the task compares its model with the one it started
  /// as.
  explicit LanguageTask(bool pairs) : pairs_(pairs) {}

  at::Tensor log_probs(const data::Batch& batch);
  /// The same for the starting model, without a graph.
  at::Tensor reference_log_probs(const data::Batch& batch);

 private:
  std::filesystem::path find_model_folder(Context& context, bool needs_weights);
  void add_adapters(Context& context, const std::optional<std::filesystem::path>& trained);
  models::LoraOptions lora_options() const;
  at::Tensor merged(const ProcessGroup& group, const std::string& name,
                    const at::Tensor& parameter) const;
  void write_companions(const std::filesystem::path& folder) const;

  bool pairs_;
  std::string model_name_;
  std::string format_ = "jsonl";
  std::optional<int64_t> lora_rank_;
  std::optional<double> lora_alpha_;
  std::vector<std::string> lora_targets_ = {"q_proj", "v_proj"};
  bool lora_merge_ = false;

  const Context* context_ = nullptr;
  /// Where config.json and the tokenizer lie.
  std::filesystem::path folder_;
  bool has_copied_ = false;
  models::CausalLm lm_ = nullptr;
  models::CausalLm reference_lm_ = nullptr;
  std::optional<models::Lora> lora_;
  nn::Weights weights_;
  int64_t longest_row_ = 0;
};

}  // namespace lockstep::trainer::language
