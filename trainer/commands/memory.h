#pragma once

#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// The peak memory of a rank with each sharding, as a table.
std::string estimate_memory(const RunContext& run);

bool is_out_of_memory(const std::exception& error);
/// The settings that would take less memory than the job's.
std::string memory_advice(const JobDefinition& job);

}  // namespace lockstep::trainer
