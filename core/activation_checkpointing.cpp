#include "activation_checkpointing.h"

#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

#include <lockstep/core/precision.h>
#include <lockstep/core/random_state.h>
#include <lockstep/nn/module.h>

namespace lockstep {
namespace {

using nn::Block;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// All that the second run needs in order to repeat the first.
struct Recipe : torch::CustomClassHolder {
  Recipe(const torch::nn::Module& module, Block::Body body, c10::Device device)
      : body(std::move(body)),
        buffers(module.buffers()),
        device(device),
        random(device),
        precision(at::autocast::is_autocast_enabled(device.type())
                      ? at::autocast::get_autocast_dtype(device.type())
                      : at::kFloat) {
    for (const at::Tensor& parameter : module.parameters()) {
      const auto same = [&](const at::Tensor& other) { return other.is_same(parameter); };
      if (parameter.requires_grad() && std::ranges::none_of(parameters, same)) {
        parameters.push_back(parameter);
      }
    }
  }

  at::Tensor run_again(const Block::Tensors& inputs) {
    detail::RandomState now(device);
    const Scope go_on(nullptr, [&](void*) { now.restore(); });
    random.restore();
    const at::AutoGradMode enable(true);
    const Autocast autocast(device, precision);
    return body(inputs);
  }

  Block::Body body;
  Block::Tensors parameters;
  Block::Tensors buffers;
  c10::Device device;
  detail::RandomState random;
  at::ScalarType precision;
};

// The parameters are inputs of this function. So a block whose input is frozen still trains, and
// each parameter gets its gradient once, in the one backward that there is.
struct Recompute : torch::autograd::Function<Recompute> {
  static at::Tensor forward(AutogradContext* context, const c10::intrusive_ptr<Recipe>& recipe,
                            at::TensorList inputs, at::TensorList /*parameters*/) {
    context->saved_data["recipe"] = c10::IValue::make_capsule(recipe);
    context->save_for_backward(inputs.vec());
    return recipe->body(inputs.vec());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& recipe = static_cast<Recipe&>(*context->saved_data["recipe"].toCapsule());
    variable_list sources = context->get_saved_variables();
    for (at::Tensor& input : sources) {
      if (input.defined()) input = input.detach().requires_grad_(input.requires_grad());
    }
    // The second run must not count as a second batch in any running statistics.
    Block::Tensors buffers;
    for (const at::Tensor& buffer : recipe.buffers) buffers.push_back(buffer.clone());
    const at::Tensor output = recipe.run_again(sources);

    sources.insert(sources.end(), recipe.parameters.begin(), recipe.parameters.end());
    const auto is_wanted = [](const at::Tensor& t) { return t.defined() && t.requires_grad(); };
    variable_list wanted;
    std::ranges::copy_if(sources, std::back_inserter(wanted), is_wanted);
    const variable_list found =
        output.requires_grad() ? torch::autograd::grad({output}, wanted, gradients, false, false,
                                                       /*allow_unused=*/true)
                               : variable_list(wanted.size());
    for (size_t index = 0; index < buffers.size(); ++index) {
      recipe.buffers[index].variable_data().copy_(buffers[index]);
    }

    variable_list result(1);  // for the recipe
    auto next = found.begin();
    for (const at::Tensor& source : sources)
      result.push_back(is_wanted(source) ? *next++ : at::Tensor());
    return result;
  }
};

}  // namespace

at::Tensor recompute_in_backward(const torch::nn::Module& module, const Block::Tensors& inputs,
                                 const Block::Body& body) {
  if (!at::GradMode::is_enabled()) return body(inputs);
  if (inputs.empty() || !std::ranges::all_of(inputs, &at::Tensor::defined)) {
    throw std::invalid_argument("a recomputed block needs at least one input, and all defined.");
  }
  const auto recipe = c10::make_intrusive<Recipe>(module, body, inputs[0].device());
  return Recompute::apply(recipe, at::TensorList(inputs), at::TensorList(recipe->parameters));
}

void checkpoint_activations(torch::nn::Module& model, bool enabled) {
  const auto blocks = nn::detail::blocks_of(model);
  if (blocks.empty()) {
    throw std::invalid_argument(
        "activation checkpointing needs a model whose blocks are marked. Derive them from "
        "lockstep::nn::Block.");
  }
  for (const auto& [name, module] : blocks) {
    Block::Wrapper& wrapper = dynamic_cast<Block&>(*module).wrappers().recomputation;
    wrapper = [module](const Block::Tensors& inputs, const Block::Body& body) {
      return recompute_in_backward(*module, inputs, body);
    };
    if (!enabled) wrapper = nullptr;
  }
}

}  // namespace lockstep
