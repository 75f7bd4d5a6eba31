#include <fstream>

#include <fmt/ranges.h>

#include <lockstep/models/vmamba.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

using models::VMamba;
using models::VMambaFamily;
using models::VMambaOptions;

VMambaOptions options_of(const io::TensorFile& reference) {
  const int64_t classes = reference.at("logits").shape[1];
  if (reference.metadata.at("family") == "v2")
    return {.width = 8, .depths = {1, 1, 2, 1}, .mlp_ratio = 2, .num_classes = classes};
  return {.family = VMambaFamily::vanilla,
          .width = 8,
          .depths = {2, 1, 1, 1},
          .d_state = 4,
          .ssm_ratio = 2,
          .mlp_ratio = 0,
          .num_classes = classes};
}

void expect_published_numbers(c10::Device device) {
  for (const char* name : {"vmamba/model_v2.safetensors", "vmamba/model_vanilla.safetensors"}) {
    const io::TensorFile file = io::open_safetensors(reference_file(name));
    VMamba model(options_of(file));
    nn::fill(
        *model, [&](const std::string& key) { return file.at("param." + key).read(); }, device);
    const Tensor logits = model(file.at("input").read().to(device));
    const Tensor loss = torch::cross_entropy_loss(logits, file.at("labels").read().to(device));
    loss.backward();
    EXPECT_TRUE(close(logits, file.at("logits").read(), 1e-4)) << name;
    EXPECT_TRUE(close(loss, file.at("loss").read(), 1e-4)) << name;
    for (const auto& item : model->named_parameters()) {
      EXPECT_TRUE(close(item.value().grad(), file.at("grad." + item.key()).read(), 1e-4))
          << name << " " << item.key();
    }
  }
}

// Names and shapes, without values.
io::TensorFile read_keys(const std::string& name) {
  io::TensorFile file;
  std::ifstream lines(reference_file("vmamba/keys/" + name + ".txt"));
  for (std::string key, shape; lines >> key >> shape;) {
    std::istringstream sizes(shape);
    for (std::string size; std::getline(sizes, size, 'x');)
      file.tensors[key].shape.push_back(std::stoll(size));
  }
  return file;
}

TEST(VMamba, LogitsLossAndEveryGradientAreThePublishedOnes) { expect_published_numbers(at::kCPU); }

TEST(GpuVMamba, GivesThePublishedNumbers) { expect_published_numbers(at::kCUDA); }

TEST(VMamba, ThePresetsHaveThePublishedTensorsUnderEverySpelling) {
  EXPECT_EQ(models::vmamba_presets().size(), 9);
  const nn::WithoutStorage later;
  for (const auto& [name, options] : models::vmamba_presets()) {
    const VMamba model(options);
    EXPECT_NO_THROW(match_weights(*model, read_keys(name))) << name;
    if (options.family != VMambaFamily::vanilla) continue;
    EXPECT_NO_THROW(match_weights(*model, models::with_vmamba_names(read_keys(name + ".legacy"))))
        << name;

    io::TensorFile single_file;
    for (auto [key, tensor] : read_keys(name).tensors) {
      std::string spelling = key;
      for (const auto& [from, to] : {std::pair{"downsample.norm", "downsample.1"},
                                     {"downsample.reduction", "downsample.2"},
                                     {"_weight", ".weight"}}) {
        if (const size_t at = spelling.find(from); at != std::string::npos)
          spelling.replace(at, std::strlen(from), to);
      }
      if (key.ends_with("_weight"))
        tensor.shape = {tensor.shape[0] * tensor.shape[1], tensor.shape[2]};
      if (key.ends_with("_proj.weight")) tensor.shape.insert(tensor.shape.end(), {1, 1});
      single_file.tensors[spelling] = tensor;
    }
    EXPECT_NO_THROW(match_weights(*model, models::with_vmamba_names(single_file))) << name;
  }
}

TEST(VMamba, TheEmaWeightsOfACheckpointGiveTheirLogits) {
  const io::TensorFile file = io::open_safetensors(reference_file("vmamba/model_v2.safetensors"));
  VMamba model(options_of(file));
  nn::fill(*model, match_weights(*model, io::open_weights(reference_file("vmamba/model_v2.pth"),
                                                          {.ema = true}))
                       .weights);
  EXPECT_TRUE(close(model(file.at("input").read()), file.at("logits_ema").read(), 1e-4));
}

TEST(VMamba, StartsAsPublished) {
  const VMamba model(VMambaOptions{.depths = {1}, .d_state = 4});
  const nn::Weights weights = nn::seeded_weights(*model, 0);
  const auto block = [&](const std::string& name) { return weights("layers.0.blocks.0." + name); };
  const auto bound = [](const Tensor& tensor) { return tensor.abs().max().item<double>(); };
  EXPECT_NEAR(block("mlp.fc1.weight").std().item<double>(), 0.02, 5e-4);
  EXPECT_EQ(bound(block("mlp.fc1.bias")), 0);
  EXPECT_NEAR(bound(block("op.conv2d.weight")), 1.0 / 3, 5e-3);
  EXPECT_NEAR(bound(block("op.x_proj_weight")), 1 / std::sqrt(96), 1e-3);
  EXPECT_NEAR(bound(block("op.dt_projs_weight")), 1 / std::sqrt(6), 5e-3);
  EXPECT_TRUE(close(block("op.A_logs").exp(), torch::arange(1, 5).expand({384, 4})));
  EXPECT_TRUE(close(block("op.Ds"), torch::ones({384}), 0));
  const Tensor exponents = torch::softplus(block("op.dt_projs_bias")).log10();
  EXPECT_NEAR(exponents.mean().item<double>(), -2, 0.1);
  EXPECT_NEAR(bound(exponents + 2), 1, 0.02);
}

TEST(VMamba, GivesEachStagesMapAndTakesAnEmptyBatch) {
  VMamba model(VMambaOptions{.width = 8, .depths = {1, 1, 1, 1}, .drop_path = 0.5});
  for (const int64_t batch : {2, 0}) {
    std::vector<std::vector<int64_t>> shapes;
    for (const Tensor& map : model->features(torch::randn({batch, 3, 35, 67})))
      shapes.push_back(map.sizes().vec());
    EXPECT_EQ(shapes,
              (decltype(shapes){
                  {batch, 8, 9, 17}, {batch, 16, 5, 9}, {batch, 32, 3, 5}, {batch, 64, 2, 3}}));
  }
}

TEST(VMamba, DropPathZeroesOrRescalesEachSamplesBranch) {
  torch::manual_seed(0);
  models::VSSBlock block(models::SS2DOptions{.channels = 8}, 0, 0.25);
  const Tensor x = torch::randn({400, 2, 2, 8});
  const Tensor dropped = block(x) - x;
  block->eval();
  const Tensor kept = dropped.flatten(1).any(1);
  EXPECT_NEAR(kept.sum().item<double>(), 300, 30);
  EXPECT_TRUE(close(dropped.index({kept}), (block(x) - x).index({kept}) / 0.75, 1e-3));
}

}  // namespace
}  // namespace lockstep::test
