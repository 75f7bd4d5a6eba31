#pragma once

#include <lockstep/core/batch_plan.h>

namespace lockstep::detail {

/// Collective. Reads a few samples on every rank, and warns if they differ. It ignores a tensor
/// that changes from one read to the next, and leaves the default generators as they were.
void warn_if_datasets_differ(const ProcessGroup& group, int64_t samples,
                             const BatchPlan::ReadSamples& read, Site site);

}  // namespace lockstep::detail
