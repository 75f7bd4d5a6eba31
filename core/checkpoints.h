#pragma once

#include <filesystem>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/export.h>

namespace lockstep {
namespace detail {
/// The name of the folder that holds the committed checkpoint of a step.
LOCKSTEP_API std::string checkpoint_name(int64_t step);
/// The steps of the committed checkpoints in a folder, newest first.
LOCKSTEP_API std::vector<int64_t> checkpoint_steps(const std::filesystem::path& folder);
}  // namespace detail

struct CheckpointOptions {
  /// How many stay. An older one goes only after a newer one is safely on the disk.
  int keep = 3;
};

/// Saves and restores a run. A checkpoint holds what is tracked and every rank's random state, and
/// opens on any number of ranks with any sharding. All ranks must see the folder.
///
///     lockstep::Checkpoints checkpoints(group, "runs/mine");
///     checkpoints.track("model", *model);
///     checkpoints.track("optimizer", optimizer);
///     int64_t step = checkpoints.resume().value_or(0);
class LOCKSTEP_API Checkpoints {
 public:
  /// Collective. Throws if another job is using the folder.
  Checkpoints(ProcessGroup group, const std::filesystem::path& folder,
              CheckpointOptions options = {}, Site = Site::current());
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  /// Lets this rank finish what it is writing.
  ~Checkpoints();

  /// Anything that `Archive::field` takes. It must live through every `resume` and `save`. Track a
  /// model before its optimizer.
  template <class T>
  void track(std::string name, T& object) {
    add([name = std::move(name), &object](Archive& archive) { archive.field(name, object); });
  }

  /// The same, for state that differs from rank to rank.
  template <class T>
  void track_per_rank(std::string name, T& object) {
    add([name = std::move(name), &object](Archive& archive) { archive.per_rank(name, object); });
  }

  /// Collective. Loads the newest whole checkpoint and returns its step, if there is one.
  std::optional<int64_t> resume(Site = Site::current());

  /// Collective. Takes a copy, and writes it in the background. Steps must not decrease; the step
  /// that was saved last is not saved again. Throws if the save before it failed.
  void save(int64_t step, Site = Site::current());

  /// Later saves do not remove the checkpoint of that step, however old it gets. It replaces the
  /// step that was protected before. Every rank passes the same.
  void protect(std::optional<int64_t> step);

  /// Collective. Returns once the last save is on the disk, or throws.
  void wait(Site = Site::current());

 private:
  struct LOCKSTEP_HIDDEN Impl;

  void add(std::function<void(Archive&)> transfer);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
