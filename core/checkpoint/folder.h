#pragma once

#include <lockstep/core/checkpoint/contents.h>

namespace lockstep::detail {

/// The files of a folder of checkpoints, as docs/checkpoints.md describes them. It knows no group.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path path_of(int64_t step) const;

  /// Creates the folder, claims it for as long as the result lives, and removes unfinished saves.
  /// Throws if another job has it.
  Scope claim(uint64_t job) const;
  /// Whether this host sees that claim.
  bool claimed_by(uint64_t job) const;

  struct Save {
    int64_t step;
    uint64_t job;
    int ranks;
    int keep;
    std::optional<int64_t> protected_step;
  };
  void write(const Save& save, const Contents& contents) const;
  /// If every rank's file is there, commits the save and then prunes. Any ranks may try at once.
  void commit_if_whole(const Save& save) const;
  /// Removes what a save that has failed on some rank has written.
  void discard(const Save& save) const;
  /// Removes the checkpoints that the save does not keep.
  void prune(const Save& save) const;

  /// What is wrong with those files of a checkpoint that fall to this reader, if anything.
  std::optional<std::string> find_damage(int64_t step, int reader, int readers) const;
  /// Renames a damaged checkpoint, so that it neither counts nor gets lost.
  void set_aside(int64_t step) const;
  /// Returns the number of ranks that wrote it.
  int open(int64_t step, Contents& contents) const;

 private:
  std::filesystem::path unfinished(int64_t step, uint64_t job) const;

  std::filesystem::path path_;
};

}  // namespace lockstep::detail
