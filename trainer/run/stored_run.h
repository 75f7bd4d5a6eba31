#pragma once

#include <lockstep/trainer/config/job_config.h>

// What earlier jobs have left on the disk about their config. It is read before any task is set up.
namespace lockstep::trainer {

/// What a run's checkpoints say about it, in the layout of any release.
struct StoredRun {
  /// From the newest checkpoint in that output that can be read.
  static std::optional<StoredRun> read(const std::filesystem::path& output);
  /// The checkpoint's field "origin", which `read` takes `settings` and `held_out` from.
  static std::string origin(const KeyTexts& settings, const std::string& held_out);

  /// The values that the run began with. For lockstep 0.1 these are only the fixed keys.
  KeyTexts settings;
  /// The record of its split, which is empty if it has none. Older releases did not keep one.
  std::optional<std::string> held_out;
  /// For those releases: the sizes and checksums of the data, as far as they kept them.
  KeyTexts data_facts;
};

/// A file of weights with its metadata, which is empty unless it is safetensors.
struct StoredWeights {
  /// The path may be that of the file's folder.
  static StoredWeights read(std::filesystem::path path);

  bool are_from_trainer() const { return metadata.contains("step"); }

  std::filesystem::path path;
  KeyTexts metadata;
};

}  // namespace lockstep::trainer
