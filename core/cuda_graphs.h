#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

/// Returns a function with the results and gradients of `forward`, which replays its forward and
/// its backward as two CUDA graphs. That pays where the host launches kernels more slowly than the
/// GPU runs them.
///
///     const auto plain = [&](const auto& in) { return model(in[0]); };
///     const auto forward = make_graphed_callable(group, *model, plain);
///     ddp.backward(loss_of(forward({images})), count);
///
/// It captures the graphs once several calls in a row have been alike in their shapes, precision,
/// training modes and frozen parameters. Any other call, and every call on a CPU, runs `forward`.
///
/// A replay runs none of the host code in `forward`, so that must be a function of its inputs and
/// of `model`'s tensors alone. It throws where it can tell otherwise, as for a collective or a
/// wait for the GPU. docs/cuda-graphs.md has the list.
LOCKSTEP_API nn::Block::Body make_graphed_callable(const ProcessGroup& group,
                                                   const ModelView& model, nn::Block::Body forward);

}  // namespace lockstep
