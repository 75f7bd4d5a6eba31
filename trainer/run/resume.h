#pragma once

#include <lockstep/trainer/reports/summary.h>
#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// Compares the job that wrote a checkpoint with the job that resumes from it.
class ResumeCheck {
 public:
  /// Collective. Before the model is placed, so that it sees the weights that the model is given.
  explicit ResumeCheck(RunContext& run);

  /// Collective, once the model has been placed.
  void gather_base_checksums();

  /// Loading throws for weights that a run cannot go on with.
  void checkpoint(Archive& archive);

  /// After loading: what else has changed. Their steps are not filled in.
  const std::vector<Change>& changes() const { return changes_; }

 private:
  /// The checksum of each tensor of a model that checkpoints leave out.
  using Checksums = std::map<std::string, uint64_t>;

  void compare_settings(Archive& archive);
  void check_frozen_models(Archive& archive) const;

  RunContext& run_;
  /// See `StoredRun::origin`.
  std::string origin_;
  KeyTexts settings_;
  /// By key: what the job has made of it, such as a number of samples, and its files' fingerprint.
  KeyTexts contents_;
  KeyTexts files_;
  std::shared_ptr<Checksums> base_ = std::make_shared<Checksums>();
  std::shared_ptr<Checksums> reference_ = std::make_shared<Checksums>();
  bool has_other_starting_weights_ = false;
  std::vector<Change> changes_;
};

/// "optimizer.lr from 0.001 to 0.1"
std::string describe(const Change& change);

}  // namespace lockstep::trainer
