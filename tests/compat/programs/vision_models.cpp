// The MLP, ResNet, VMamba and the scan, against the same formulas in plain LibTorch.
#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/scan.h>
#include <lockstep/models/vmamba.h>

#include "checks.h"

namespace compat {
namespace {

namespace models = lockstep::models;

/// Applies a model's layers by the published names of their tensors.
struct ByName {
  bool has(const std::string& name) const { return state.contains(name); }
  Tensor get(const std::string& name) const { return has(name) ? state.at(name) : Tensor(); }

  Tensor linear(const std::string& name, const Tensor& x) const {
    return at::linear(x, state.at(name + ".weight"), get(name + ".bias"));
  }
  Tensor layer_norm(const std::string& name, const Tensor& x) const {
    return at::layer_norm(x, {x.size(-1)}, state.at(name + ".weight"), state.at(name + ".bias"));
  }
  Tensor batch_norm(const std::string& name, const Tensor& x) const {
    return at::batch_norm(x, state.at(name + ".weight"), state.at(name + ".bias"),
                          state.at(name + ".running_mean"), state.at(name + ".running_var"), false,
                          0, 1e-5, false);
  }
  Tensor conv(const std::string& name, const Tensor& x, int64_t stride) const {
    const Tensor& weight = state.at(name + ".weight");
    return at::conv2d(x, weight, get(name + ".bias"), stride, weight.size(2) / 2, 1,
                      x.size(1) / weight.size(1));
  }
  Tensor conv_channels_last(const std::string& name, const Tensor& x, int64_t stride) const {
    return conv(name, x.permute({0, 3, 1, 2}), stride).permute({0, 2, 3, 1});
  }

  NamedTensors state;
};

/// Initial weights can be so small that a branch hardly shows in the result.
ByName enlarge(const torch::nn::Module& model) {
  int phase = 0;
  for (const Tensor& parameter : model.parameters()) {
    parameter.add_(pattern(parameter.sizes(), ++phase) / 3);
  }
  return {copy_state(model)};
}

void check_mlp() {
  models::Mlp mlp(models::MlpOptions{.inputs = 6, .hidden = {5}, .outputs = 3, .dropout = 0.5});
  mlp->eval();
  const ByName w = enlarge(*mlp);
  const Tensor x = pattern({4, 2, 3});
  expect_close(mlp->forward(x), w.linear("layers.1", at::gelu(w.linear("layers.0", x.flatten(1)))));
  // The library made these layers, and the program still recognises them.
  const auto layer = mlp->named_modules()["layers.0"];
  expect(layer->as<nn::Linear>() != nullptr && dynamic_cast<nn::Block*>(layer.get()) != nullptr);
  expect(mlp->modules()[0]->as<models::MlpImpl>() == mlp.get());
}

int64_t count_parameters(const torch::nn::Module& model) {
  int64_t count = 0;
  for (const Tensor& parameter : model.parameters()) count += parameter.numel();
  return count;
}

void check_resnet() {
  models::ResNet resnet(models::ResNetOptions{.num_classes = 3, .in_channels = 1});
  resnet->eval();
  const ByName w{copy_state(*resnet)};
  const Tensor images = pattern({2, 1, 16, 16});
  Tensor x = at::max_pool2d(w.batch_norm("bn1", w.conv("conv1", images, 2)).relu(), 3, 2, 1);
  for (int index = 0; index < 8; ++index) {
    const std::string block = c10::str("layer", 1 + (index / 2), ".", index % 2, ".");
    const int64_t stride = index > 0 && index % 2 == 0 ? 2 : 1;
    const Tensor y = w.batch_norm(block + "bn1", w.conv(block + "conv1", x, stride)).relu();
    if (stride == 2) x = w.batch_norm(block + "downsample.1", w.conv(block + "downsample.0", x, 2));
    x = (x + w.batch_norm(block + "bn2", w.conv(block + "conv2", y, 1))).relu();
  }
  expect_close(resnet->forward(images), w.linear("fc", x.mean({2, 3})), 1e-3);

  const auto modules = resnet->named_modules();
  expect(modules[""]->as<models::ResNetImpl>() == resnet.get());
  expect(modules["conv1"]->as<nn::Conv2d>() != nullptr);
  expect(modules["layer1.0.bn1"]->as<nn::BatchNorm>() != nullptr);

  // These are the sizes of torchvision's models.
  const nn::WithoutStorage without;
  expect(count_parameters(*models::ResNet(models::ResNetOptions{})) == 11'689'512);
  expect(count_parameters(*models::ResNet(models::ResNetOptions{50})) == 25'557'032);
}

/// One step from the state `h`, which is [batch, E, N]. `u` and `delta` are [batch, E].
Tensor scan_step(Tensor& h, const Tensor& u, const Tensor& delta, const Tensor& a, const Tensor& b,
                 const Tensor& c) {
  const Tensor d = at::softplus(delta).unsqueeze(2);
  h = (d * a).exp() * h + d * b.unsqueeze(1) * u.unsqueeze(2);
  return (h * c.unsqueeze(1)).sum(2);
}

Tensor plain_cross_scan(const models::CrossScan& in) {
  const int64_t height = in.u.size(1);
  const int64_t width = in.u.size(2);
  Tensor y = in.u * in.D.view({4, -1}).sum(0);
  for (int64_t route = 0; route < 4; ++route) {
    Tensor h = at::zeros({});
    for (int64_t step = 0; step < height * width; ++step) {
      const int64_t place = route < 2 ? step : (height * width) - 1 - step;
      const int64_t row = route % 2 == 0 ? place / width : place % height;
      const int64_t column = route % 2 == 0 ? place % width : place / height;
      const auto pixel = [&](const Tensor& map) { return map.select(1, row).select(1, column); };
      pixel(y).add_(scan_step(h, pixel(in.u),
                              pixel(in.delta[route]) + in.delta_bias.chunk(4)[route],
                              in.A.chunk(4)[route], pixel(in.B[route]), pixel(in.C[route])));
    }
  }
  return y;
}

void check_scans() {
  const models::CrossScan in{.u = pattern({2, 3, 4, 5}, 1),
                             .delta = pattern({4, 2, 3, 4, 5}, 2),
                             .A = -pattern({20, 2}, 3).exp(),
                             .B = pattern({4, 2, 3, 4, 2}, 4),
                             .C = pattern({4, 2, 3, 4, 2}, 5),
                             .D = pattern({20}, 6),
                             .delta_bias = pattern({20}, 7)};
  expect_close(models::cross_scan(in), plain_cross_scan(in));
  expect_close(
      models::cross_scan_reference({in.u, in.delta, in.A, in.B, in.C, in.D, in.delta_bias}),
      plain_cross_scan(in));

  const Tensor u = pattern({2, 20, 3}, 8);
  const Tensor delta = pattern({2, 20, 3}, 9);
  const Tensor b = pattern({2, 1, 2, 3}, 10);
  const Tensor c = pattern({2, 1, 2, 3}, 11);
  const Tensor y = models::selective_scan(u, delta, in.A, b, c, in.D, in.delta_bias);
  Tensor h = at::zeros({});
  for (int64_t step = 0; step < 3; ++step) {
    const auto now = [&](const Tensor& x) { return x.select(-1, step).flatten(1); };
    expect_close(now(y), scan_step(h, now(u), now(delta) + in.delta_bias, in.A, now(b), now(c)) +
                             in.D * now(u));
  }
}

Tensor plain_ss2d(const ByName& w, const std::string& prefix, const Tensor& x, bool gated) {
  const auto halves = w.linear(prefix + "in_proj", x).chunk(gated ? 2 : 1, 3);
  const Tensor u = at::silu(w.conv_channels_last(prefix + "conv2d", halves[0], 1));
  const Tensor steps = w.get(prefix + "dt_projs_weight");
  const Tensor a = -w.get(prefix + "A_logs").exp();
  const auto parts = at::einsum("bhwe,rce->rbhwc", {u, w.get(prefix + "x_proj_weight")})
                         .split_with_sizes({steps.size(2), a.size(1), a.size(1)}, 4);
  const Tensor y = w.layer_norm(
      prefix + "out_norm",
      plain_cross_scan({u, at::einsum("rbhwc,rec->rbhwe", {parts[0], steps}), a, parts[1], parts[2],
                        w.get(prefix + "Ds"), w.get(prefix + "dt_projs_bias").flatten()}));
  return w.linear(prefix + "out_proj", gated ? y * at::silu(halves[1]) : y);
}

Tensor plain_block(const ByName& w, const std::string& prefix, const Tensor& input, bool gated) {
  Tensor x = input + plain_ss2d(w, prefix + "op.", w.layer_norm(prefix + "norm", input), gated);
  if (!w.has(prefix + "norm2.weight")) return x;
  const Tensor hidden = w.linear(prefix + "mlp.fc1", w.layer_norm(prefix + "norm2", x));
  return x + w.linear(prefix + "mlp.fc2", at::gelu(hidden));
}

void check_vmamba_parts() {
  const Tensor x = pattern({2, 2, 3, 8});
  models::SS2D mixer(models::SS2DOptions{.channels = 8, .d_state = 2, .ssm_ratio = 1.5});
  const ByName of_mixer = enlarge(*mixer);
  expect_close(mixer->forward(x), plain_ss2d(of_mixer, "", x, false), 1e-3);

  models::VSSBlock block(models::SS2DOptions{.channels = 8});
  const ByName of_block = enlarge(*block);
  expect(of_block.get("mlp.fc1.weight").size(0) == 32);
  expect_close(block->forward(x), plain_block(of_block, "", x, false), 1e-3);

  models::VSSBlock gated(models::SS2DOptions{8, 2, 2, models::VMambaFamily::vanilla}, 0, 0.5);
  gated->eval();
  const ByName of_gated = enlarge(*gated);
  expect_close(gated(x), plain_block(of_gated, "", x, true), 1e-3);
}

void check_vmamba() {
  models::VMamba vmamba(
      models::VMambaOptions{.width = 8, .depths = {1, 1}, .num_classes = 3, .in_channels = 2});
  const ByName w = enlarge(*vmamba);
  const Tensor images = pattern({2, 2, 8, 16});
  Tensor x = w.conv_channels_last("patch_embed.0", images.permute({0, 2, 3, 1}), 2);
  x = w.conv_channels_last("patch_embed.5", at::gelu(w.layer_norm("patch_embed.2", x)), 2);
  x = plain_block(w, "layers.0.blocks.0.", w.layer_norm("patch_embed.7", x), false);
  const std::vector<Tensor> maps = vmamba->features(images);
  expect(maps.size() == 2);
  expect_close(maps[0], x.permute({0, 3, 1, 2}), 1e-3);
  x = w.layer_norm("layers.0.downsample.3", w.conv_channels_last("layers.0.downsample.1", x, 2));
  x = w.layer_norm("classifier.norm", plain_block(w, "layers.1.blocks.0.", x, false));
  expect_close(vmamba->forward(images), w.linear("classifier.head", x.mean({1, 2})), 1e-3);

  const auto modules = vmamba->named_modules();
  expect(modules[""]->as<models::VMambaImpl>() == vmamba.get());
  expect(modules["layers.0.blocks.0"]->as<models::VSSBlockImpl>() != nullptr);
  expect(dynamic_cast<nn::Block*>(modules["layers.0.blocks.0"].get()) != nullptr);
  expect(modules["layers.0.blocks.0.op"]->as<models::SS2DImpl>() != nullptr);
  expect(modules["layers.0.blocks.0.norm"]->as<nn::LayerNorm>() != nullptr);
}

void check_published_vmambas() {
  const auto is = [](const std::string& name, int64_t width, int64_t depth, double ssm_ratio,
                     double drop_path) {
    const models::VMambaOptions& o = models::vmamba_presets().at(name);
    const bool vanilla = name.starts_with("vanilla");
    return o.family == (vanilla ? models::VMambaFamily::vanilla : models::VMambaFamily::v2) &&
           o.width == width && o.depths == std::vector<int64_t>{2, 2, depth, 2} &&
           o.d_state == (vanilla ? 16 : 1) && o.ssm_ratio == ssm_ratio && o.drop_path == drop_path;
  };
  expect(is("vmamba_tiny_s1l8", 96, 8, 1, 0.2));
  expect(is("vmamba_small_s1l20", 96, 20, 1, 0.3));
  expect(is("vmamba_base_s1l20", 128, 20, 1, 0.5));
  expect(is("vmamba_tiny_s2l5", 96, 5, 2, 0.2));
  expect(is("vmamba_small_s2l15", 96, 15, 2, 0.3));
  expect(is("vmamba_base_s2l15", 128, 15, 2, 0.6));
  expect(is("vanilla_vmamba_tiny", 96, 9, 2, 0.2));
  expect(is("vanilla_vmamba_small", 96, 27, 2, 0.3));
  expect(is("vanilla_vmamba_base", 128, 27, 2, 0.6));

  const io::TensorFile renamed =
      models::with_vmamba_names({.tensors = {{"head.bias", {.shape = {3}}}}});
  expect(renamed.tensors.size() == 1 && renamed.at("classifier.head.bias").numel() == 3);
}

}  // namespace

void check_vision_models() {
  const at::NoGradGuard no_grad;
  check_mlp();
  check_resnet();
  check_scans();
  check_vmamba_parts();
  check_vmamba();
  check_published_vmambas();
}

}  // namespace compat
