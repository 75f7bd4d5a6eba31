#pragma once

#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// Whether a name fits a pattern, in which * stands for anything. A name also fits the patterns of
/// the modules that it lies in.
bool matches(const std::string& pattern, const std::string& name);
bool matches_any(const std::vector<std::string>& patterns, const std::string& name);

/// Applies `model.dtype` and what is frozen, and checks that each pattern fits a parameter.
void prepare_parameters(const RunContext& run);

}  // namespace lockstep::trainer
