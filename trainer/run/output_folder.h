#pragma once

#include <lockstep/trainer/run/run_context.h>

// What is in a run's output, and keeping it from being overwritten. All of it is for rank 0.
namespace lockstep::trainer {

/// The step of the output's newest checkpoint, or 0 if there is none.
int64_t newest_checkpoint_in(const std::filesystem::path& output);

/// The step that weights were saved at, or 0 if they do not say.
int64_t step_of_weights(const std::filesystem::path& path);

/// Throws if training would replace the weights that it has started from.
void check_output_spares_weights(const RunContext& run);

/// Moves those of these entries that are there into a new folder earlier-N, and returns that.
std::filesystem::path move_aside(const std::filesystem::path& output,
                                 const std::set<std::string>& names);

/// For a run that starts afresh. Returns where the earlier results went, if there were any.
std::optional<std::filesystem::path> move_earlier_results_aside(const RunContext& run);

}  // namespace lockstep::trainer
