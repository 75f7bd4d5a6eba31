#include "script_module.h"

#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>

namespace lockstep::nn {
namespace {

namespace jit = torch::jit;

std::string class_of(const jit::Module& script) { return script.type()->name().value().name(); }

std::optional<c10::IValue> constant_argument(const jit::Node& node,
                                             std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (node.maybeSchema() != nullptr && node.hasNamedInput(name)) {
      return jit::toIValue(node.namedInput(name));
    }
  }
  return {};
}

// The mode that was built into an operator whose result depends on the mode.
std::optional<bool> fixed_mode_of(const jit::Node& node) {
  const auto mode = constant_argument(node, {"train", "training"});
  if (!mode || !mode->isBool()) return {};
  const auto probability = constant_argument(node, {"p", "dropout"});
  if (probability && probability->isDouble() && probability->toDouble() == 0) return {};
  const auto statistics = constant_argument(node, {"running_mean"});
  if (statistics && statistics->isNone()) return {};
  return mode->toBool();
}

std::optional<detail::TracedLayer> traced_layer_in(const jit::Module& script,
                                                   const std::string& title) {
  const auto forward = script.find_method("forward");
  if (!forward) return {};
  std::shared_ptr<jit::Graph> graph = forward->graph()->copy();
  jit::Inline(*graph);
  std::optional<detail::TracedLayer> found;
  bool draws = false;
  jit::DepthFirstGraphNodeIterator nodes(graph);
  while (const jit::Node* const node = nodes.next()) {
    if (node->kind() == jit::prim::GetAttr && node->s(jit::attr::name) == "training") return {};
    draws |= node->isNondeterministic();
    if (const auto mode = fixed_mode_of(*node); mode && !found) {
      found = {fmt::format("{} in {}", node->kind().toUnqualString(), title), *mode, script};
    }
  }
  // In eval mode, these leave no operator behind.
  const std::string name = class_of(script);
  if (!found && (name == "DropPath" || name == "StochasticDepth")) found = {title, draws, script};
  return found;
}

}  // namespace

ScriptModuleImpl::ScriptModuleImpl(const jit::Module& script)
    : Module(class_of(script)), script_(script._ivalue()) {
  for (const auto& [name, tensor] : script.named_parameters(/*recurse=*/false)) {
    register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const auto& [name, tensor] : script.named_buffers(/*recurse=*/false)) {
    buffer_slots_.emplace_back(script.type()->getAttributeSlot(name),
                               register_buffer(name, tensor));
  }
  for (const auto& [name, child] : script.named_children()) {
    register_module(name, std::make_shared<ScriptModuleImpl>(child));
  }
}

at::Tensor ScriptModuleImpl::forward(const at::Tensor& input) {
  const c10::IValue output = script_.forward({input});
  if (output.isTensor()) return output.toTensor();
  throw std::invalid_argument(fmt::format(
      "the forward of the TorchScript module {} returns a {}. Make it return one tensor.", name(),
      output.tagKind()));
}

// A frozen script has no such attribute.
void ScriptModuleImpl::train(bool on) {
  Module::train(on);
  if (script_.hasattr("training")) script_.setattr("training", on);
}

bool ScriptModuleImpl::is_training() const noexcept {
  return script_.hasattr("training") && script_.is_training();
}

void ScriptModuleImpl::refresh_buffers() const {
  for (const auto& [slot, buffer] : buffer_slots_) {
    const c10::IValue& now = script_._ivalue()->getSlot(slot);
    if (!now.isTensor() || now.toTensor().is_same(buffer)) continue;
    buffer.set_data(now.toTensor().detach());
    script_._ivalue()->setSlot(slot, buffer);
  }
}

namespace detail {

void run_unoptimized(const jit::Module& script) {
  for (const jit::Module& module : script.modules()) {
    for (const jit::Method& method : module.get_methods()) {
      if (auto* const function = jit::tryToGraphFunction(method.function())) {
        function->_set_initial_executor_execution_mode(jit::ExecutorExecutionMode::SIMPLE);
      }
    }
  }
  // A method that has run already has kept its executor.
  for (const jit::Method& method : script.get_methods()) {
    if (auto* const function = jit::tryToGraphFunction(method.function())) {
      function->get_executor() = jit::GraphExecutor(function->optimized_graph(), method.name(),
                                                    jit::ExecutorExecutionMode::SIMPLE);
    }
  }
}

void allow_batches_of_one_value(const jit::Module& script) {
  for (jit::Function* const each : script._ivalue()->compilation_unit()->get_functions()) {
    auto* const function = jit::tryToGraphFunction(*each);
    if (function == nullptr) continue;
    function->clear_optimized_graphs();
    if (function->name() != "_verify_batch_size") continue;
    for (jit::Node* raise :
         jit::findAllNodes(*function->graph(), jit::prim::RaiseException, true)) {
      raise->destroy();
    }
  }
}

// A scripted model may have traced parts. It may also fix a mode on purpose, so apart from the
// whole model, only the layers that always read their mode in Python are looked at.
std::optional<TracedLayer> find_traced_layer(const jit::Module& script) {
  for (const auto& [name, module] : script.named_modules()) {
    const std::string type = class_of(module);
    if (!type.starts_with("BatchNorm") && type.find("Drop") == std::string::npos &&
        type != "StochasticDepth") {
      continue;
    }
    if (auto found = traced_layer_in(module, fmt::format("{} \"{}\"", type, name))) return found;
  }
  return traced_layer_in(script, "its forward");
}

}  // namespace detail
}  // namespace lockstep::nn
