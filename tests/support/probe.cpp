// Runs single pieces of lockstep on files, for the Python tests to compare with their peers.
// usage: probe COMMAND INPUT OUTPUT.safetensors
#include <fmt/format.h>

#include <lockstep/data/images.h>
#include <lockstep/data/images/pixel_ops.h>
#include <lockstep/data/images/transforms.h>
#include <lockstep/io/file.h>
#include <lockstep/lockstep.h>
#include <lockstep/models/causal_lm.h>
#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/vm_unet.h>
#include <lockstep/trainer/tasks/classify/mix.h>

namespace {

using namespace lockstep;
using torch::Tensor;
using Results = std::map<std::string, Tensor>;
namespace fs = std::filesystem;

Tensor tensor_of(data::Image image) {
  return torch::from_blob(image.at(0, 0), {image.height, image.width, 3}, at::kByte).clone();
}

Tensor tensor_of(data::Box box) { return torch::tensor({box.x, box.y, box.width, box.height}); }

std::string bytes_of(const fs::path& path) { return io::InputFile(path).read_all(1 << 30); }

data::Image decoded(const fs::path& path) {
  return data::to_rgb(data::decode_raster(bytes_of(path)));
}

Tensor transformed(const fs::path& path, const data::ImageOptions& options, uint64_t seed) {
  const Tensor pixels = torch::empty({options.height, options.width, options.pixels.channels});
  data::Random random(seed);
  data::load_image(path, options, random, pixels);
  return pixels.permute({2, 0, 1});
}

// Each file of a folder: whole, and as evaluation sees it in a square and in an oblong.
Results images(const fs::path& folder) {
  Results results;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const int bands = data::inspect_image(entry).channels;
    const data::PixelOptions pixels{.channels = bands == 1 ? 3 : bands};
    results["whole/" + name] = data::read_image(entry, pixels);
    if (pixels.channels == 3) results["eval/" + name] = transformed(entry, {}, 0);
    const std::vector<float> zeros(pixels.channels, 0);
    const std::vector<float> ones(pixels.channels, 1);
    results["oblong/" + name] = transformed(entry, {28, 56, pixels, zeros, ones}, 0);
  }
  return results;
}

struct BlackAndWhite : data::Dataset {
  int64_t size() const override { return 2; }
  data::Sample get(int64_t index, data::Random& /*random*/) const override {
    const Tensor label = torch::scalar_tensor(index, at::kLong);
    return {{"input", label * torch::ones({1, 32, 32})}, {"labels", label}};
  }
};

Results augmentations(const fs::path& path) {
  Results results;
  const data::Image original = decoded(path);
  for (int op = 0; op < data::kOps; ++op) {
    for (const int magnitude : {-9, 4, 10}) {
      data::Image image = original;
      data::apply(static_cast<data::Op>(op), std::abs(magnitude), magnitude < 0, image);
      results[fmt::format("op/{}/{}", op, magnitude)] = tensor_of(image);
    }
  }
  const auto mixed = trainer::classify::mixed_in_pairs(std::make_shared<BlackAndWhite>(),
                                                       {.mixup = 0.8, .cutmix = 1});
  std::map<std::string, std::vector<Tensor>> draws;
  for (uint64_t seed = 0; seed < 4000; ++seed) {
    data::Random random(seed);
    draws["crops"].push_back(tensor_of(data::random_crop(original.width, original.height, random)));
    draws["erasures"].push_back(
        tensor_of(data::random_erasure(224, 224, random).value_or(data::Box{})));
    const data::Batch pair = mixed->load({.indices = {1}, .seed = seed, .step_indices = {0, 1}});
    draws["mixes"].push_back(
        torch::stack({pair["own"][0], pair["input"].mean(), pair["input"].std()}));
    data::Image small = data::resize(original, {0, 0, 64, 64}, 16, 16, {0, 0, 16, 16});
    results["small"] = tensor_of(small);
    data::rand_augment(small, random);
    draws["rand_augment"].push_back(tensor_of(small));
    if (seed >= 20) continue;
    draws["basic"].push_back(
        transformed(path, {.height = 64, .width = 64, .augment = data::Augment::basic}, seed));
    const data::PixelOptions in_floats{.value_range = data::ValueRange{0, 255}};
    draws["basic_in_floats"].push_back(transformed(
        path, {.height = 64, .width = 64, .pixels = in_floats, .augment = data::Augment::basic},
        seed));
    draws["flipped"].push_back(
        transformed(path, {.height = 48, .width = 64, .vertical_flip = true}, seed));
    draws["rotated"].push_back(
        transformed(path, {.height = 48, .width = 64, .rotation = 30}, seed));
    draws["angles"].push_back(torch::scalar_tensor(data::Random(seed).uniform(-30, 30)));
  }
  results["plain"] = transformed(path, {.height = 48, .width = 64}, 0);
  for (const auto& [name, list] : draws) results[name] = torch::stack(list);
  return results;
}

Results weights(const fs::path& path) {
  Results results;
  for (const auto& [name, tensor] : io::open_weights(path).tensors) results[name] = tensor.read();
  return results;
}

// The file is matched with an MLP. KEY and PREFIX in the environment choose a part of it.
Results matched(const fs::path& path) {
  const auto option = [](const char* name) {
    return std::getenv(name) != nullptr ? std::getenv(name) : "";
  };
  const models::Mlp model(models::MlpOptions{12, {40, 30}, 4});
  const io::TensorFile file =
      io::open_weights(path, {.key = option("KEY"), .prefix = option("PREFIX")});
  nn::fill(*model.ptr(), match_weights(*model, file).weights);
  const auto state = nn::detail::state_dict(*model);
  return {state.begin(), state.end()};
}

Results resnet(const fs::path& folder) {
  const io::TensorFile file = io::open_weights(folder / "model.safetensors");
  models::ResNet model(
      models::ResNetOptions{.depth = file.tensors.contains("layer1.0.conv3.weight") ? 50 : 18});
  nn::fill(*model, match_weights(*model, file).weights);
  model->eval();
  return {{"logits", model(io::open_safetensors(folder / "input.safetensors").at("input").read())}};
}

Results vm_unet(const fs::path& path) {
  const io::TensorFile file = io::open_safetensors(path);
  models::VmUnet model(
      models::VmUnetOptions{.width = 8, .depths = {1, 1, 1, 1}, .decoder_depths = {1, 1, 1, 1}});
  nn::fill(*model, match_weights(*model, file.under("weight.")).weights);
  model->eval();
  return {{"logits", model(file.at("input").read())}};
}

Results language_model(const fs::path& folder) {
  const nn::WithoutStorage later;
  models::CausalLm model(models::read_causal_lm_config(folder));
  nn::fill(*model, match_weights(*model, models::open_causal_lm_weights(folder)).weights);
  return {{"logits", model(io::open_safetensors(folder / "input.safetensors").at("input").read())}};
}

// The scale and the weights after each step of a loop whose loss overflows now and then.
Results scaler(const fs::path& path, const ProcessGroup& group) {
  const Tensor inputs = io::open_safetensors(path).at("inputs").read();
  Results results;
  for (const std::string kind : {"stock", "sharded"}) {
    torch::nn::Module model;
    const Tensor weight = model.register_parameter("weight", torch::ones({inputs.size(2)}));
    DistributedDataParallel ddp(
        group, model, {.sharding = kind == "stock" ? Sharding::none : Sharding::optimizer});
    std::unique_ptr<torch::optim::Optimizer> optimizer =
        std::make_unique<torch::optim::AdamW>(model.parameters(), 0.1);
    if (kind == "sharded") optimizer = std::make_unique<AdamW>(ddp, model.parameters(), 0.1);
    LossScaler scaler(group, {.initial_scale = 64, .growth_interval = 2});
    std::vector<Tensor> history;
    for (const Tensor& batch : inputs.unbind()) {
      const Share share = share_of(batch.size(0), group.rank(), group.size());
      optimizer->zero_grad();
      ddp.backward(scaler.scale((batch.narrow(0, share.begin, share.size) * weight).square().sum()),
                   share.size);
      scaler.step(*optimizer);
      scaler.update();
      history.push_back(torch::cat({scaler.current_scale().view(1), weight.detach()}));
    }
    results[kind] = group.all_gather(torch::stack(history)).back();
  }
  return results;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const ProcessGroup group = init_process_group({.backend = Backend::shm, .print_table = false});
  const std::map<std::string, std::function<Results(const fs::path&)>> commands{
      {"images", images},
      {"augmentations", augmentations},
      {"weights", weights},
      {"matched", matched},
      {"resnet", resnet},
      {"vm_unet", vm_unet},
      {"language_model", language_model},
      {"scaler", [&](const fs::path& path) { return scaler(path, group); }}};
  const Results results = commands.at(argv[1])(argv[2]);
  if (group.rank() == 0) io::save_safetensors(argv[3], results);
}
