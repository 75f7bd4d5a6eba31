// Two models and two optimizers. The generator learns to draw from a normal around (2, -1).
#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

int main() {
  namespace nn = torch::nn;
  const auto group = lockstep::init_process_group();
  const auto device = group.device();
  group.seed_per_rank(0);

  nn::Sequential generator(nn::Linear(4, 2));
  nn::Sequential critic(nn::Linear(2, 32), nn::GELU(), nn::Linear(32, 1));
  generator->to(device);
  critic->to(device);
  const lockstep::DistributedDataParallel generator_ddp(group, *generator);
  lockstep::DistributedDataParallel critic_ddp(group, *critic);
  const auto options = torch::optim::AdamOptions(0.01).betas({0.5, 0.99});
  torch::optim::Adam generator_optimizer(generator->parameters(), options);
  torch::optim::Adam critic_optimizer(critic->parameters(), options);

  const auto centre = torch::tensor({2.0, -1.0}).to(device);
  const auto draw = [&](int64_t count) {
    return generator->forward(torch::randn({count, 4}, device));
  };
  for (int step = 0; step < 800; ++step) {
    const auto fake = draw(64);
    critic_optimizer.zero_grad();
    torch::softplus(-critic->forward(centre + torch::randn({64, 2}, device))).mean().backward();
    torch::softplus(critic->forward(fake.detach())).mean().backward();
    critic_optimizer.step();

    // This backward runs through the critic too. Those gradients are thrown away, so they can stay
    // here.
    const auto local = critic_ddp.no_sync();
    generator_optimizer.zero_grad();
    torch::softplus(-critic->forward(fake)).mean().backward();
    generator_optimizer.step();
  }

  generator_ddp.check_replicas();
  if (group.rank() == 0)
    std::cout << "distance " << (draw(4096).mean(0) - centre).norm().item<double>() << '\n';
}
