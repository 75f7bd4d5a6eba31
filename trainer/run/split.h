#pragma once

#include <lockstep/trainer/context.h>
#include <lockstep/trainer/run/stored_run.h>

namespace lockstep::trainer {

/// The name of a split's record in the metadata of weights.
inline constexpr const char* kHeldOut = "held_out";

/// The split of `data.val_fraction`. A run draws it once, and keeps the lots of the held-out
/// samples in its checkpoints and weights. From then on only those samples are for validation, so
/// none that was trained on can ever be.
class Split {
 public:
  using LotOf = std::function<Lot(int64_t index, uint64_t seed)>;

  Split(Context& context, int64_t samples, double fraction, const LotOf& lot_of)
      : context_(context), samples_(samples), fraction_(fraction), lot_of_(lot_of) {}

  /// For a new run. It goes on with the split of its starting weights if that is one of this data.
  void begin(const StoredWeights& start);
  /// The split of a run that has checkpoints.
  void recall(const StoredRun& run);
  /// The split that these weights were trained with.
  void recall(const StoredWeights& weights);

  const std::vector<bool>& is_held_out() const { return is_held_out_; }
  std::string record() const;
  /// The run, if it is too old to have a record. Its split was then drawn again from its seed,
  /// which is right only for the same data: see `check_redrawn_split`.
  const std::optional<StoredRun>& redrawn_for() const { return redrawn_for_; }

 private:
  struct Record {
    static Record parse(const Config& config, const std::string& text);

    uint64_t seed = 0;
    double fraction = 0;
    int64_t samples = 0;
    std::set<uint64_t> lots;
  };

  void draw(uint64_t seed, double fraction, bool joins_copies);
  /// Holds out those of the record's samples that are there.
  void take(const Record& record);
  void recall_record(const std::string& text);

  Context& context_;
  int64_t samples_;
  double fraction_;
  const LotOf& lot_of_;
  Record record_;
  std::vector<bool> is_held_out_;
  std::optional<StoredRun> redrawn_for_;
};

/// Throws unless this job's data, of which those are the sizes and checksums, is that of the run.
void check_redrawn_split(const JobConfig& config, const KeyTexts& data_facts, const StoredRun& run);

}  // namespace lockstep::trainer
