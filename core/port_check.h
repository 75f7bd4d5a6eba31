#pragma once

#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/sampler.h>
#include <lockstep/export.h>

namespace lockstep {

/// Collective. Checks that N ranks compute what one process would. `forward_backward` runs your
/// loop's forward and backward on that run of a batch of `samples`, which every rank must have. It
/// is called once with this rank's share, and once with the whole batch and nothing reduced.
///
/// Throws std::runtime_error, naming the first parameter whose two gradients differ by more than
/// `tolerance` times its largest element. Buffers and generators are left as they were, and
/// gradients are cleared. Needs `Sharding::none`.
LOCKSTEP_API void check_port(DistributedDataParallel& ddp, int64_t samples,
                             const std::function<void(Share)>& forward_backward,
                             double tolerance = 1e-3, Site = Site::current());

}  // namespace lockstep
