#pragma once

#include <lockstep/comm/communicator.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// Collective. Gives every rank the values that `root` has, unseen by autograd.
void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info);

/// Keeps this rank's copy of a model the same as the others'.
class Replica {
 public:
  /// Collective. Throws, naming the first difference, unless the ranks have the same tensors by
  /// name, shape, dtype and layout, and the same `settings`.
  Replica(Communicator& communicator, torch::nn::Module& model, const std::string& settings,
          Site site);

  torch::nn::Module& model() const { return model_; }

  /// Collective. All but the fully sharded parameters.
  void broadcast_parameters();
  /// Collective.
  void broadcast_buffers(int root);

  /// Throws if a parameter has been added, removed or replaced.
  void check_structure() const;

  /// Whether a parameter has been written to in a way that no earlier step did. A load or an edit
  /// on some ranks only looks like that.
  bool looks_edited();

  /// Collective. Compares checksums of the parameters.
  void check_agreement() const;

 private:
  struct Parameter {
    std::string name;
    at::Tensor tensor;
    const void* address = nullptr;
    int64_t version = 0;
    int64_t most_writes = 0;
  };

  Communicator& communicator_;
  torch::nn::Module& model_;
  Site site_;
  std::vector<Parameter> parameters_;
  std::vector<at::Tensor> buffers_;
};

}  // namespace lockstep::detail
