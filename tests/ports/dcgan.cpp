// DCGAN, with BatchNorm in both networks.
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
  const auto data = port::Pairs(torch::rand({26, 1, 8, 8}), torch::zeros(26)).stacked();
  nn::Sequential generator(
      nn::ConvTranspose2d(nn::ConvTranspose2dOptions(5, 6, 4).bias(false)), nn::BatchNorm2d(6),
      nn::ReLU(), nn::ConvTranspose2d(nn::ConvTranspose2dOptions(6, 1, 4).stride(2).padding(1)),
      nn::Tanh());
  nn::Sequential discriminator(
      nn::Conv2d(nn::Conv2dOptions(1, 6, 4).stride(2).padding(1).bias(false)), nn::BatchNorm2d(6),
      nn::LeakyReLU(), nn::Conv2d(6, 1, 4), nn::Flatten(), nn::Sigmoid());
  generator->to(device);
  discriminator->to(device);
  // +dp const lockstep::DataParallel generate(group, generator);
  // +dp const lockstep::DataParallel discriminate(group, discriminator);
  // +ddp nn::ModuleList both(generator, discriminator);
  // +ddp const lockstep::DistributedDataParallel ddp(group, *both);
  torch::optim::SGD generator_optimizer(generator->parameters(), port::sgd(0.02));
  torch::optim::SGD discriminator_optimizer(discriminator->parameters(), port::sgd(0.02));
  const auto options = torch::data::DataLoaderOptions(6).drop_last(true).workers(2);
  auto loader = torch::data::make_data_loader(data, RandomSampler(26), options);  // -ddp
  // +ddp auto loader = lockstep::make_data_loader(group, data, RandomSampler(26), options);

  const auto random = at::make_generator<at::CPUGeneratorImpl>(2);
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (auto& batch : *loader) {
      discriminator->zero_grad();
      const Tensor on_real = discriminator->forward(batch.data.to(device));  // -dp
      // +dp const Tensor on_real = discriminate(batch.data.to(device));
      torch::binary_cross_entropy(on_real, torch::full_like(on_real, 0.9)).backward();
      const Tensor noise = torch::randn({6, 5, 1, 1}, random).to(device);
      const Tensor fakes = generator->forward(noise);  // -
      // +dp const Tensor fakes = generate(noise);
      // +ddp const Tensor fakes = generator->forward(loader->own_rows(noise));
      const Tensor on_fakes = discriminator->forward(fakes.detach());  // -dp
      // +dp const Tensor on_fakes = discriminate(fakes.detach());
      torch::binary_cross_entropy(on_fakes, torch::zeros_like(on_fakes)).backward();
      discriminator_optimizer.step();

      generator->zero_grad();
      const Tensor fooled = discriminator->forward(fakes);  // -dp
      // +dp const Tensor fooled = discriminate(fakes);
      torch::binary_cross_entropy(fooled, torch::ones_like(fooled)).backward();
      generator_optimizer.step();
    }
  }
  port::leave("generator", generator);
  port::leave("discriminator", discriminator);
}
