// A convolutional classifier with BatchNorm. Its last batch has 2 images, so of three ranks, two
// get one image and the third gets none.
// + #include <lockstep/lockstep.h>

#include "port.h"

namespace nn = torch::nn;
using torch::Tensor;
using torch::data::samplers::RandomSampler;

struct NetImpl : nn::Module {
  Tensor forward(const Tensor& images) {
    const Tensor features = torch::max_pool2d(norm1(conv(images)).tanh(), 2).flatten(1);
    return fc2(norm2(fc1(features)).tanh()).log_softmax(1);
  }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(nn::Conv2dOptions(1, 4, 3).bias(false)));
  nn::BatchNorm2d norm1 = register_module("norm1", nn::BatchNorm2d(4));
  nn::Linear fc1 = register_module("fc1", nn::Linear(36, 12));
  nn::BatchNorm1d norm2 =
      register_module("norm2", nn::BatchNorm1d(nn::BatchNormOptions(12).eps(0.1)));
  nn::Linear fc2 = register_module("fc2", nn::Linear(12, 5));
};
TORCH_MODULE(Net);

int main() {
  const torch::Device device = port::default_device();  // -
  // + const auto group = lockstep::init_process_group();
  // + const torch::Device device = group.device();
  torch::manual_seed(1);
  const auto data = port::Pairs(torch::randn({22, 1, 8, 8}), torch::randint(5, {22})).stacked();
  Net model;
  model->to(device);
  // +dp const lockstep::DataParallel parallel(group, model);
  // +ddp lockstep::DistributedDataParallel ddp(group, *model);
  torch::optim::SGD optimizer(model->parameters(), port::sgd(0.05));
  auto loader = torch::data::make_data_loader(data, RandomSampler(22), 10);  // -ddp
  // +ddp auto loader = lockstep::make_data_loader(group, data, RandomSampler(22), 10);

  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      const Tensor output = model->forward(batch.data.to(device));  // -dp
      // +dp const Tensor output = parallel(batch.data.to(device));
      const Tensor loss = torch::nll_loss(output, batch.target.to(device, torch::kLong));
      loss.backward();  // -ddp
      // +ddp ddp.backward_mean(loss, output.size(0));
      optimizer.step();
    }
  }
  port::leave("model", model);
}
