// WGAN-GP, whose penalty needs a second derivative.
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
  const auto data = port::Pairs(torch::randn({27, 3}) + 2, torch::zeros(27)).stacked();
  nn::Sequential generator(nn::Linear(4, 8), nn::GELU(), nn::Linear(8, 3));
  nn::Sequential critic(nn::Linear(3, 8), nn::Tanh(), nn::Linear(8, 1));
  generator->to(device);
  critic->to(device);
  // +ddp const lockstep::DistributedDataParallel generator_ddp(group, *generator);
  // +ddp const lockstep::DistributedDataParallel critic_ddp(group, *critic);
  // +dp const lockstep::DataParallel generate(group, generator);
  // +dp const lockstep::DataParallel criticize(group, critic);
  torch::optim::SGD generator_optimizer(generator->parameters(), port::sgd(0.01));
  torch::optim::SGD critic_optimizer(critic->parameters(), port::sgd(0.01));
  auto loader = torch::data::make_data_loader(data, RandomSampler(27), 9);  // -ddp
  // +ddp auto loader = lockstep::make_data_loader(group, data, RandomSampler(27), 9);

  const auto random = at::make_generator<at::CPUGeneratorImpl>(2);
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      const Tensor real = batch.data.to(device);
      Tensor noise = torch::randn({9, 4}, random).to(device);
      Tensor mix = torch::rand({9, 1}, random).to(device);
      // +ddp noise = loader->own_rows(noise);
      // +ddp mix = loader->own_rows(mix);
      const Tensor fakes = generator->forward(noise).detach();  // -dp
      // +dp const Tensor fakes = generate(noise).detach();
      const Tensor between = torch::lerp(real, fakes, mix).requires_grad_();
      const Tensor score = critic->forward(between).sum();  // -dp
      // +dp const Tensor score = criticize(between).sum();
      const Tensor slope = torch::autograd::grad({score}, {between}, {}, true, true)[0];
      const Tensor penalty = (slope.norm(2, 1) - 1).square().mean();
      critic_optimizer.zero_grad();
      const Tensor gap = critic->forward(fakes).mean() - critic->forward(real).mean();  // -dp
      // +dp const Tensor gap = criticize(fakes).mean() - criticize(real).mean();
      (gap + 10 * penalty).backward();
      critic_optimizer.step();

      generator_optimizer.zero_grad();
      (-critic->forward(generator->forward(noise)).mean()).backward();  // -dp
      // +dp (-criticize(generate(noise)).mean()).backward();
      generator_optimizer.step();
    }
  }
  port::leave("generator", generator);
  port::leave("critic", critic);
}
