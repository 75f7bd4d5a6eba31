#pragma once

#include <lockstep/trainer/rewards.h>
#include <lockstep/trainer/tasks/language/text_data.h>

namespace lockstep::trainer::language {

/// The functions of `grpo.rewards`, in Python or in C++.
class Judge {
 public:
  explicit Judge(std::map<std::string, Reward> registered) : registered_(std::move(registered)) {}

  void declare(Keys& keys);
  /// Finds each function, so that a wrong name is told before any work.
  void open(Context& context, const TextData& data, const Policy& policy);

  /// Whether completions have to become text.
  bool reads_text() const { return reads_text_; }
  /// What the log calls each function.
  const std::vector<std::string>& names() const { return names_; }
  const std::vector<double>& weights() const { return weights_; }

  /// Collective. All ranks' scores in rank order, as fp64 [completions, functions] on the host. NaN
  /// stands for none. `source` is the file of the rows, and `prompts` their text if they have only
  /// ids.
  at::Tensor score(const std::vector<Completion>& completions,
                   const std::vector<std::string>& prompts, const std::filesystem::path& source,
                   int64_t step) const;

 private:
  std::vector<std::optional<double>> call(size_t function,
                                          const std::vector<Completion>& completions,
                                          const io::Json& for_python) const;

  std::map<std::string, Reward> registered_;
  std::vector<std::string> functions_;
  std::vector<double> weights_;
  std::optional<double> timeout_s_;

  const Context* context_ = nullptr;
  /// It is not the tokenizer's, which keeps PyTorch from transformers.
  mutable Helper helper_;
  /// Those of all rows, so that a function gets the same arguments for any batch.
  std::set<std::string> columns_;
  std::vector<std::string> names_;
  bool reads_text_ = false;
};

}  // namespace lockstep::trainer::language
