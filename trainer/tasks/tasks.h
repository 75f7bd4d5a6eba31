#pragma once

#include <filesystem>

#include <lockstep/trainer/trainer.h>

// The built-in tasks. Each is one folder, and is written as a user's would be: with the installed
// headers alone.
namespace lockstep::trainer {

/// A file under share/lockstep/ of the installed tree, or of the build tree.
std::filesystem::path installed_file(const std::filesystem::path& name);

void register_classify(Trainer& trainer);
void register_language(Trainer& trainer);
void register_segment(Trainer& trainer);

inline void register_built_in_tasks(Trainer& trainer) {
  register_classify(trainer);
  register_language(trainer);
  register_segment(trainer);
}

}  // namespace lockstep::trainer
