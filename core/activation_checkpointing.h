#pragma once

#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

/// Makes each outermost nn::Block keep only its inputs, and run again during backward. The graph,
/// the dropout masks and the running statistics stay those of the plain model. Throws if there is
/// no block.
LOCKSTEP_API void checkpoint_activations(const ModelView& model, bool enabled = true);

/// The same for one call, in a model without block marks. `module` must hold every parameter and
/// buffer that `body` touches.
LOCKSTEP_API at::Tensor recompute_in_backward(const ModelView& module,
                                              const nn::Block::Tensors& inputs,
                                              const nn::Block::Body& body);

}  // namespace lockstep
