#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

#include "rings.h"

using torch::data::samplers::RandomSampler;

int main() {
  auto group = lockstep::init_process_group();
  const auto device = group.device();

  torch::manual_seed(0);
  const Rings rings(3075);
  auto data = Rings(rings).map(torch::data::transforms::Stack<>());
  torch::nn::Sequential model(torch::nn::Linear(2, 64), torch::nn::GELU(),
                              torch::nn::Linear(64, 3));
  model->to(device);
  lockstep::DataParallel parallel(group, model);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  auto loader = torch::data::make_data_loader(data, RandomSampler(3075), 96);

  for (int epoch = 0; epoch < 10; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      const auto logits = parallel(batch.data.to(device));
      const auto loss = torch::cross_entropy_loss(logits, batch.target.to(device));
      loss.backward();
      optimizer.step();
    }
  }
  std::cout << c10::str("accuracy ", rings.accuracy_of(model, device), "\n");
}
