#pragma once

#include <torch/nn/module.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/distributed_data_parallel.h>

namespace lockstep::detail {

/// Collective. Throws, naming the first difference, unless the ranks have the same options, and the
/// same tensors by name, shape, dtype and layout.
void check_same_model(Communicator& communicator, const torch::nn::Module& model,
                      const DataParallelOptions& options, Site site);

}  // namespace lockstep::detail
