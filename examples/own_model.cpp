// The trainer, with a model of your own: run it as `own_model model.name=small_cnn`.
#include <torch/torch.h>

#include <lockstep/trainer/trainer.h>

namespace {

struct SmallCnn : torch::nn::Module {
  explicit SmallCnn(const lockstep::ClassifierShape& shape)
      : conv(register_module("conv", torch::nn::Conv2d(shape.input[0], 16, 5))),
        head(register_module("head", torch::nn::Linear(16 * 4 * 4, shape.num_classes))) {}

  torch::Tensor forward(const torch::Tensor& images) {
    return head(torch::adaptive_avg_pool2d(conv(images).relu(), {4, 4}).flatten(1));
  }

  torch::nn::Conv2d conv;
  torch::nn::Linear head;
};

}  // namespace

int main(int argc, char** argv) {
  const auto make = [](const auto& shape) { return std::make_shared<SmallCnn>(shape); };
  return lockstep::Trainer().register_model("small_cnn", make, "head.").main(argc, argv);
}
