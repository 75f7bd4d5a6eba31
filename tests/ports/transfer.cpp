// Fine-tunes a TorchScript backbone under a new head, with class weights and ignored labels.
#include <torch/script.h>
// + #include <lockstep/lockstep.h>

#include "port.h"

namespace nn = torch::nn;
using torch::Tensor;
using torch::data::samplers::RandomSampler;

int main() {
  const torch::Device device = port::default_device();  // -
  // + const auto group = lockstep::init_process_group();
  // + const torch::Device device = group.device();
  torch::manual_seed(1);
  const Tensor labels = torch::randint(-1, 3, {24}, torch::kLong);
  const auto data = port::Pairs(torch::randn({24, 3, 6, 6}), labels).stacked();
  torch::jit::Module backbone = torch::jit::load("../backbone.pt", device);
  backbone.train();
  nn::Linear head(6, 3);
  head->to(device);
  // +dp const lockstep::DataParallel parallel(group, backbone);
  // +ddp const lockstep::DistributedDataParallel backbone_ddp(group, backbone);
  // +ddp lockstep::DistributedDataParallel ddp(group, *head);
  std::vector<Tensor> parameters = head->parameters();
  for (const Tensor& parameter : backbone.parameters()) parameters.push_back(parameter);
  torch::optim::SGD optimizer(parameters, port::sgd(0.05));
  auto loader = torch::data::make_data_loader(data, RandomSampler(24), 10);  // -ddp
  // +ddp auto loader = lockstep::make_data_loader(group, data, RandomSampler(24), 10);

  const Tensor weights = torch::tensor({0.2, 1.0, 3.5}).to(device);
  for (int epoch = 0; epoch < 4; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      const Tensor target = batch.target.to(device);
      const Tensor logits = head(backbone.forward({batch.data.to(device)}).toTensor());  // -dp
      // +dp const Tensor logits = head(parallel(batch.data.to(device)));
      const Tensor loss =
          torch::cross_entropy_loss(logits, target, weights, at::Reduction::Mean, -1);
      loss.backward();  // -ddp
      // +ddp ddp.backward_mean(loss, weights.index({target.index({target != -1})}).sum());
      optimizer.step();
    }
  }
  port::leave("backbone", backbone);
  port::leave("head", head);
}
