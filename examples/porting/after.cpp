// Trains a classifier, evaluates it after each epoch, and saves the best one. docs/porting.md takes
// this program from one process to many.
#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

#include "../rings.h"

namespace nn = torch::nn;
using torch::data::samplers::RandomSampler;
using torch::data::samplers::SequentialSampler;

int main(int argc, char** argv) {
  const auto group = lockstep::init_process_group();
  const torch::Device device = group.device();

  torch::manual_seed(0);
  const auto train_set = Rings(1000).map(torch::data::transforms::Stack<>());
  const auto test_set = Rings(500).map(torch::data::transforms::Stack<>());
  nn::Sequential model(nn::Linear(2, 32), nn::BatchNorm1d(32), nn::GELU(), nn::Linear(32, 3));
  model->to(device);
  lockstep::DataParallel parallel(group, model);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  auto train_loader = torch::data::make_data_loader(train_set, RandomSampler(1000), 64);
  auto test_loader = torch::data::make_data_loader(test_set, SequentialSampler(500), 64);

  double best = 0;
  for (int epoch = 1; epoch <= 4; ++epoch) {
    model->train();
    torch::Tensor loss;
    for (auto& batch : *train_loader) {
      optimizer.zero_grad();
      const auto logits = parallel(batch.data.to(device));
      loss = torch::cross_entropy_loss(logits, batch.target.to(device));
      loss.backward();
      optimizer.step();
    }

    model->eval();
    const torch::NoGradGuard no_grad;
    int64_t correct = 0;
    for (auto& batch : *test_loader) {
      const auto predicted = parallel(batch.data.to(device)).argmax(1);
      correct += predicted.eq(batch.target.to(device)).sum().item<int64_t>();
    }
    const double accuracy = static_cast<double>(correct) / 500;

    const auto report = [&] {
      std::cout << "loss " << loss.item<double>() << ", accuracy " << accuracy << '\n';
      if (accuracy > best) torch::save(model, argc > 1 ? argv[1] : "best.pt");
    };
    group.on_rank_zero(report);
    best = std::max(best, accuracy);
  }
}
