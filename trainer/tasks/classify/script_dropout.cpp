#include "script_dropout.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/library.h>

#include <lockstep/models/dropout.h>

namespace lockstep::trainer::classify {
namespace {

template <auto kDropout>
at::Tensor in_place(const at::Tensor& x, double p, bool training) {
  return training ? x.copy_(kDropout(x.clone(), p, training)) : x;
}

// timm's and torchvision's drop path draw with this.
at::Tensor bernoulli(const at::Tensor& x, double p, const std::optional<at::Generator>& generator) {
  return generator ? x.bernoulli_(p, generator)
                   : x.copy_(models::keep_mask(x.sizes(), 1 - p, x.device()));
}

// Each has the name and the arguments of ATen's.
TORCH_LIBRARY(lockstep_by_sample, library) {
  library.def("dropout(Tensor input, float p, bool train) -> Tensor", models::dropout);
  library.def("feature_dropout(Tensor input, float p, bool train) -> Tensor",
              models::feature_dropout);
  library.def("dropout_(Tensor(a!) self, float p, bool train) -> Tensor(a!)",
              in_place<models::dropout>);
  library.def("feature_dropout_(Tensor(a!) self, float p, bool train) -> Tensor(a!)",
              in_place<models::feature_dropout>);
  library.def(
      "bernoulli_.float(Tensor(a!) self, float p=0.5, *, Generator? generator=None) -> Tensor(a!)",
      bernoulli);
}

void replace_draws(torch::jit::Block& block) {
  const std::vector<torch::jit::Node*> nodes(block.nodes().begin(), block.nodes().end());
  for (torch::jit::Node* const node : nodes) {
    for (torch::jit::Block* const inner : node->blocks()) replace_draws(*inner);
    if (!node->kind().is_aten() || node->maybeSchema() == nullptr) continue;
    const std::string name = std::string("lockstep_by_sample::") + node->kind().toUnqualString();
    if (!c10::Dispatcher::singleton().findSchema({name, node->schema().overload_name()})) continue;
    node->replaceWithNewSymbol(c10::Symbol::fromQualString(name));
    node->destroy();
  }
}

}  // namespace

void draw_masks_by_sample(const torch::jit::Module& script) {
  for (torch::jit::Function* const each : script._ivalue()->compilation_unit()->get_functions()) {
    auto* const function = torch::jit::tryToGraphFunction(*each);
    if (function == nullptr) continue;
    replace_draws(*function->graph()->block());
    function->clear_optimized_graphs();
  }
}

}  // namespace lockstep::trainer::classify
