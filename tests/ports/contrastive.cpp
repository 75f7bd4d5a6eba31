// Two encoders and a learnt temperature, as in CLIP. Every pair in the batch is compared.
// + #include <lockstep/lockstep.h>

#include "port.h"

namespace nn = torch::nn;
using torch::Tensor;
using torch::data::samplers::RandomSampler;

struct ClipImpl : nn::Module {
  std::tuple<Tensor, Tensor> forward(const Tensor& image, const Tensor& text) {
    return {nn::functional::normalize(images->forward(image)),
            nn::functional::normalize(texts(text))};
  }

  nn::Sequential images =
      register_module("images", nn::Sequential(nn::Linear(6, 8), nn::GELU(), nn::Linear(8, 4)));
  nn::Linear texts = register_module("texts", nn::Linear(5, 4));
  Tensor log_scale = register_parameter("log_scale", torch::ones({}));
};
TORCH_MODULE(Clip);

int main() {
  const torch::Device device = port::default_device();  // -
  // + const auto group = lockstep::init_process_group();
  // + const torch::Device device = group.device();
  torch::manual_seed(1);
  const auto data = port::Pairs(torch::randn({22, 6}), torch::randn({22, 5})).stacked();
  Clip model;
  model->to(device);
  // +dp const lockstep::DataParallel parallel(group, model);
  // +ddp const lockstep::DistributedDataParallel ddp(group, *model);
  torch::optim::SGD optimizer(model->parameters(), port::sgd(0.05));
  auto loader = torch::data::make_data_loader(data, RandomSampler(22), 10);  // -ddp
  // +ddp auto loader = lockstep::make_data_loader(group, data, RandomSampler(22), 10);

  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      auto [images, texts] = model(batch.data.to(device), batch.target.to(device));  // -dp
      // +dp auto [images, texts] = parallel(batch.data.to(device), batch.target.to(device));
      // +ddp images = lockstep::gather_with_gradient(group, images);
      // +ddp texts = lockstep::gather_with_gradient(group, texts);
      const Tensor logits = model->log_scale.exp() * images.mm(texts.t());
      const Tensor pairs = torch::arange(logits.size(0), device);
      (torch::cross_entropy_loss(logits, pairs) + torch::cross_entropy_loss(logits.t(), pairs))
          .backward();
      optimizer.step();
    }
  }
  port::leave("model", model);
}
