#include "model_warnings.h"

#include <fmt/format.h>

#include <lockstep/core/transform/batch_norm.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/script_module.h>

namespace lockstep::detail {
namespace {

std::string name_from(const std::string& prefix) { return prefix.substr(0, prefix.size() - 1); }

}  // namespace

ModelWarnings::ModelWarnings(Communicator& communicator, const torch::nn::Module& model)
    : communicator_(communicator), blocks_(nn::detail::blocks_of(model)) {
  for (auto& entry : nn::detail::modules_of(model)) {
    if (communicator.size() > 1 && is_batch_norm(*entry.second)) {
      batch_norms_.push_back(std::move(entry));
    }
  }
  for (const auto& [prefix, script] : nn::detail::scripts_of(model)) {
    const auto traced = nn::detail::find_traced_layer(script->script());
    if (!traced) continue;
    std::erase_if(batch_norms_, [&, &within = prefix](const auto& entry) {
      return !traced->is_training && entry.first.starts_with(within);
    });
    if (std::ranges::none_of(script->parameters(), &at::Tensor::requires_grad)) continue;
    communicator.warn_once(
        "traced", fmt::format("this model was traced, so {} stays in {} mode, and train() and "
                              "eval() do not change it. Export the model with torch.jit.script.",
                              traced->description, traced->is_training ? "training" : "eval"));
  }
}

void ModelWarnings::after_reduction() {
  check_batch_norms();
  check_blocks();
}

// A layer in eval mode may be frozen for good, or may start to train later.
void ModelWarnings::check_batch_norms() {
  std::erase_if(batch_norms_, [&](const auto& entry) {
    if (!entry.second->is_training()) return false;
    if (is_synchronized(*entry.second)) return true;
    communicator_.warn_once(
        "BatchNorm",
        fmt::format("BatchNorm \"{}\" takes its statistics from each rank's own share, so the "
                    "result differs from one process's. To use the whole batch, call "
                    "synchronize_batch_norm, or in the trainer set model.sync_batch_norm.",
                    name_from(entry.first)));
    return true;
  });
}

// `forward` is not virtual, so a call through the type of a wrapped module goes past the block. One
// rank may skip a block, so this is told only if no checkpointed block has run.
void ModelWarnings::check_blocks() {
  const Modules blocks = std::exchange(blocks_, {});
  const auto wrappers_of = [](const auto& entry) -> const nn::Block::Wrappers& {
    return dynamic_cast<nn::Block&>(*entry.second).wrappers();
  };
  const auto has_run = [&](const auto& entry) { return wrappers_of(entry).have_run; };
  if (blocks.empty() || !wrappers_of(blocks[0]).recomputation ||
      std::ranges::any_of(blocks, has_run)) {
    return;
  }
  communicator_.warn_once(
      "blocks",
      fmt::format("activation checkpointing is on, but the first step ran no block, such as "
                  "\"{}\". Call a wrapped layer as a lockstep::nn::AsBlock<Layer>, and not "
                  "as a Layer.",
                  name_from(blocks[0].first)));
}

}  // namespace lockstep::detail
