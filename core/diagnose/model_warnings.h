#pragma once

#include <torch/nn/module.h>

#include <lockstep/comm/communicator.h>

namespace lockstep::detail {

/// Warns of the layers of an attached model that do not work as the user would expect.
class ModelWarnings {
 public:
  /// Warns at once of a trainable script that was traced.
  ModelWarnings(Communicator& communicator, const torch::nn::Module& model);

  /// Warns of a BatchNorm that trains unsynchronised, and of a block that was bypassed.
  void after_reduction();

 private:
  using Modules = std::vector<std::pair<std::string, torch::nn::Module*>>;

  void check_batch_norms();
  void check_blocks();

  Communicator& communicator_;
  /// Those that have yet to be checked, with their names as prefixes.
  Modules batch_norms_;
  Modules blocks_;
};

}  // namespace lockstep::detail
