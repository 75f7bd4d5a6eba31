// A ported loop that survives: stop it with Ctrl-C or kill it, and the same command goes on.
#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

#include "rings.h"

int main(int argc, char** argv) {
  const lockstep::StopSignals stop;
  const auto group = lockstep::init_process_group();

  torch::manual_seed(0);
  const Rings rings(3001);
  torch::nn::Sequential model(torch::nn::Linear(2, 64), torch::nn::GELU(), torch::nn::Dropout(0.1),
                              torch::nn::Linear(64, 3));
  model->to(group.device());
  lockstep::DistributedDataParallel ddp(group, *model, {.sharding = lockstep::Sharding::optimizer});
  lockstep::AdamW optimizer(ddp, model->parameters(), 0.01);
  auto loader =
      lockstep::make_data_loader(group, Rings(rings).map(torch::data::transforms::Stack<>()), 50);

  lockstep::Checkpoints checkpoints(group, argc > 1 ? argv[1] : "runs/resumable");
  checkpoints.track("model", *model);
  checkpoints.track("optimizer", optimizer);
  checkpoints.track("loader", *loader);
  int64_t step = checkpoints.resume().value_or(0);

  while (loader->epoch() < 30) {
    for (auto& on_host : *loader) {
      const auto [points, labels] = group.to_device(on_host);
      optimizer.zero_grad();
      ddp.backward(
          torch::cross_entropy_loss(model->forward(points), labels, {}, at::Reduction::Sum),
          labels.size(0));
      optimizer.step();

      const bool stopping = stop.received(group);
      if (++step % 100 == 0 || stopping) checkpoints.save(step);
      if (stopping) return lockstep::kStoppedBySignal;
    }
  }
  model->eval();
  if (group.rank() == 0)
    std::cout << "accuracy " << rings.accuracy_of(model, group.device()) << '\n';
}
