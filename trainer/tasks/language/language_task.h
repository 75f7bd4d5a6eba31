#pragma once

#include <lockstep/trainer/tasks/language/generations.h>
#include <lockstep/trainer/tasks/language/generator.h>

namespace lockstep::trainer::language {

/// What the tasks share: a model from a Hugging Face folder, its data, and generating from it.
class LanguageTask : public Task {
 public:
  void declare(Keys& keys) override;
  void setup(Context& context) override;
  nn::Weights weights(Context& /*context*/) override { return policy_.weights(); }
  void predict(const data::Batch& batch, const std::filesystem::path& folder) override;
  std::string finish_predictions(const ProcessGroup& group,
                                 const std::filesystem::path& folder) override;
  void save(const ProcessGroup& group, const std::filesystem::path& folder,
            const io::Metadata& metadata) override;
  void checkpoint(Archive& archive) override { policy_.checkpoint(archive); }
  std::optional<int64_t> activation_bytes(int64_t rows) const override;
  std::string describe_data() const override;

 protected:
  explicit LanguageTask(RowKind kind);

  /// Whether the loss compares the model with the one that it started as.
  virtual bool needs_reference() const { return false; }
  virtual Policy::Needs needs() const { return {.reference = needs_reference()}; }
  /// Whether the command computes the loss.
  bool scores() const { return context_->trains() || context_->command() == Command::eval; }
  /// Collective.
  models::Sequences sequences(const data::Batch& batch) const {
    return sequences_in_step(context_->group(), policy_.model(), batch);
  }
  /// What a forward keeps for backward, with so many tokens, and so many of them for images.
  int64_t bytes_for(int64_t tokens, int64_t of_images) const;

  Context* context_ = nullptr;
  Policy policy_;
  TextData data_;
  Generator generator_;

 private:
  void prepare_to_generate(Context& context);

  RowKind kind_;
  std::optional<std::string> prompt_;
  std::vector<std::filesystem::path> images_;
  models::GenerationOptions sampling_;
  Completions unwritten_;
  /// On rank 0, for a file of prompts.
  std::optional<Generations> generations_;
  /// The first sample that an earlier job has not answered.
  std::optional<int64_t> first_open_;
};

/// The sum of each sequence's values.
at::Tensor sum_by_sequence(const at::Tensor& values, const std::vector<int64_t>& lengths);

}  // namespace lockstep::trainer::language
