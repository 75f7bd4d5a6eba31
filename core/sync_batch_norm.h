#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/nn/layers.h>

namespace lockstep {

/// Makes every lockstep::nn::BatchNorm in the model take its statistics over all ranks' batches.
/// Its forward and backward are then collective in training, so a rank without samples runs them
/// on zero rows. Throws if the model has one of LibTorch's BatchNorm layers, which offer no way in.
void synchronize_batch_norm(const ProcessGroup& group, torch::nn::Module& model);

}  // namespace lockstep
