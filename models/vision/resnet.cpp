#include <lockstep/models/resnet.h>

namespace lockstep::models {
namespace {

nn::Conv2d conv(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
  const double fan_out = static_cast<double>(out * kernel * kernel);
  return nn::Conv2d(in, out,
                    nn::Conv2dOptions{.kernel = kernel,
                                      .stride = stride,
                                      .padding = kernel / 2,
                                      .bias = false,
                                      .layout = at::MemoryFormat::ChannelsLast,
                                      .init = nn::normal(std::sqrt(2 / fan_out))});
}

}  // namespace

class ResNetImpl::Residual : public nn::Module, public nn::Block {
 public:
  Residual(int64_t in, int64_t width, int64_t out, int64_t stride) {
    const bool bottleneck = out != width;
    if (bottleneck) add(conv(in, width, 1, 1));
    add(conv(bottleneck ? width : in, width, 3, stride));
    add(conv(width, out, bottleneck ? 1 : 3, 1));
    if (stride == 1 && in == out) return;
    const auto downsample = register_module("downsample", std::make_shared<torch::nn::Module>());
    shortcut_.emplace(downsample->register_module("0", conv(in, out, 1, stride)),
                      downsample->register_module("1", nn::BatchNorm(out)));
  }

  at::Tensor forward(const at::Tensor& input) {
    return run({input}, [this](const Tensors& in) {
      at::Tensor x = path_[0](in[0]);
      for (size_t index = 1; index < path_.size(); ++index) x = path_[index](x.relu_());
      return x.add_(shortcut_ ? (*shortcut_)(in[0]) : in[0]).relu_();
    });
  }

 private:
  struct Normalized {
    Normalized(nn::Conv2d conv, nn::BatchNorm norm)
        : conv(std::move(conv)), norm(std::move(norm)) {}
    at::Tensor operator()(const at::Tensor& x) { return norm(conv(x)); }

    nn::Conv2d conv;
    nn::BatchNorm norm;
  };

  void add(const nn::Conv2d& layer) {
    const std::string number = std::to_string(path_.size() + 1);
    register_module("conv" + number, layer);
    path_.emplace_back(layer, register_module("bn" + number, nn::BatchNorm(layer->weight.size(0))));
  }

  std::vector<Normalized> path_;
  std::optional<Normalized> shortcut_;
};

ResNetImpl::ResNetImpl(const ResNetOptions& options)
    : conv1_(register_module("conv1", conv(options.in_channels, 64, 7, 2))),
      bn1_(register_module("bn1", nn::BatchNorm(64))) {
  if (options.depth != 18 && options.depth != 50) {
    throw std::invalid_argument("a ResNet's depth is 18 or 50.");
  }
  const bool deep = options.depth == 50;
  const std::array depths = deep ? std::array{3, 4, 6, 3} : std::array{2, 2, 2, 2};
  int64_t channels = 64;
  for (int stage = 0; stage < 4; ++stage) {
    const auto layer =
        register_module("layer" + std::to_string(stage + 1), std::make_shared<torch::nn::Module>());
    const int64_t width = int64_t{64} << stage;
    const int64_t out = deep ? 4 * width : width;
    for (int index = 0; index < depths[stage]; ++index) {
      const int64_t stride = stage > 0 && index == 0 ? 2 : 1;
      blocks_.push_back(
          std::make_shared<Residual>(std::exchange(channels, out), width, out, stride));
      layer->register_module(std::to_string(index), blocks_.back());
    }
  }
  fc_ = register_module("fc", nn::Linear(channels, options.num_classes));
}

at::Tensor ResNetImpl::forward(const at::Tensor& images) {
  at::Tensor x = bn1_(conv1_(images.contiguous(at::MemoryFormat::ChannelsLast))).relu_();
  x = at::max_pool2d(x, 3, 2, 1);
  for (const auto& block : blocks_) x = block->forward(x);
  return fc_(x.mean({2, 3}));
}

}  // namespace lockstep::models
