#include "graphs_key.h"

#include <lockstep/core/cuda_graphs.h>
#include <lockstep/trainer/tasks/common/batch_norm.h>

namespace lockstep::trainer {

void GraphsKey::apply(const Context& context, Model& model) const {
  if (!is_on_ || !context.trains()) return;
  const Config& config = context.config();
  const auto refuse_with = [&](bool applies, const std::string& what) {
    if (applies) config.refuse("train.cuda_graphs", "it does not go with " + what + ".");
  };
  refuse_with(config.get<std::string>("train.sharding") == "full", "train.sharding=full");
  refuse_with(config.get<bool>("train.activation_checkpointing"), "train.activation_checkpointing");
  refuse_with(bool(model.forward_with_auxiliary), "a model that has an auxiliary head");
  refuse_with(exchanges_statistics(context, *model.module),
              "BatchNorm over several ranks. Set model.sync_batch_norm to false");
  if (context.command() != Command::train) return;
  const nn::Block::Body graphed = make_graphed_callable(
      context.group(), *model.module,
      [forward = model.forward](const nn::Block::Tensors& in) { return forward(in[0]); });
  model.forward = [graphed](const at::Tensor& x) { return graphed({x}); };
}

}  // namespace lockstep::trainer
