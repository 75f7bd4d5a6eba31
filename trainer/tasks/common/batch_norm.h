#pragma once

#include <lockstep/nn/module.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

/// Whether that model's forward will take part in collectives, for the statistics of BatchNorm.
inline bool exchanges_statistics(const Context& context, const torch::nn::Module& model) {
  const Config& config = context.config();
  return context.trains() && context.group().size() > 1 &&
         config.get<bool>("model.sync_batch_norm") &&
         !config.get<bool>("model.freeze_batch_norm") && !nn::detail::batch_norms_of(model).empty();
}

}  // namespace lockstep::trainer
