#pragma once

#include <lockstep/trainer/reports/summary.h>
#include <lockstep/trainer/run/run.h>

namespace lockstep::trainer {

/// What a checkpoint says of the job that wrote it, against the job that resumes.
class ResumeCheck {
 public:
  /// Before the model is placed, so that it sees the weights that the model is given.
  explicit ResumeCheck(Run& run);

  /// Collective, once the model has been placed.
  void gather_base_checksums();

  /// Loading throws for a change that a run cannot go on with.
  void checkpoint(Archive& archive);

  /// After loading: what else has changed. Their steps are not filled in.
  const std::vector<Change>& changes() const { return changes_; }

 private:
  void check_fixed_keys(Archive& archive);
  void check_base_model(Archive& archive) const;
  void compare_settings(Archive& archive);
  void refuse_change(const std::string& key, const std::string& now, const std::string& then) const;

  const Run& run_;
  /// The keys, and what is in the files that they name.
  KeyTexts settings_;
  KeyTexts contents_;
  /// With adapters: the checksum of each tensor that checkpoints leave out.
  std::shared_ptr<std::map<std::string, uint64_t>> base_;
  std::vector<Change> changes_;
};

/// "optimizer.lr from 0.001 to 0.1"
std::string describe(const Change& change);

}  // namespace lockstep::trainer
