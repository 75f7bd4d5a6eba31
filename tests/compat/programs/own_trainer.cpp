// The trainer with models of a user's own. It takes one step of SGD on two ranks, and compares the
// weights with those that plain LibTorch gets.
//
//     own_trainer MODEL INPUTS OUTPUT
#include <iostream>

#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/trainer.h>

namespace {

struct ProbeImpl : torch::nn::Module {
  explicit ProbeImpl(const lockstep::ClassifierShape& shape)
      : fc(register_module(
            "fc", torch::nn::Linear(c10::multiply_integers(shape.input), shape.num_classes))) {
    const at::NoGradGuard no_grad;
    fc->weight.zero_();
    fc->bias.zero_();
  }

  at::Tensor forward(const at::Tensor& images) { return fc(images.flatten(1)); }

  torch::nn::Linear fc;
};
TORCH_MODULE(Probe);

Probe make_holder(const lockstep::ClassifierShape& shape) {
  return Probe(lockstep::ClassifierShape{.input = shape.input, .num_classes = shape.num_classes});
}

bool stepped_alike(const std::string& data_path, const std::string& weights_path) {
  const lockstep::io::TensorFile data = lockstep::io::open_safetensors(data_path);
  Probe plain(lockstep::ClassifierShape{{3, 8, 8}, 3});
  at::cross_entropy_loss(plain(data.at("input").read()), data.at("labels").read()).backward();
  const lockstep::io::TensorFile found = lockstep::io::open_safetensors(weights_path);
  return std::ranges::all_of(plain->named_parameters(), [&](const auto& item) {
    return found.at(item.key()).read().allclose(-0.5 * item.value().grad(), 1e-4, 1e-5);
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> given(argv, argv + argc);
  const std::string data = given.at(2) + "/images.safetensors";
  const std::vector<std::string> arguments{given.at(0),
                                           given.at(2) + "/bare.yaml",
                                           "model.name=" + given.at(1),
                                           "output=" + given.at(3),
                                           "data.format=tensors",
                                           "data.train=" + data,
                                           "train.batch_size=20",
                                           "optimizer.name=sgd",
                                           "optimizer.lr=0.5"};
  std::vector<const char*> pointers;
  for (const std::string& argument : arguments) pointers.push_back(argument.c_str());

  const auto make_pointer = [](const auto& shape) { return std::make_shared<ProbeImpl>(shape); };
  lockstep::Trainer trainer;
  trainer.register_model("holder", make_holder).register_model("pointer", make_pointer, "fc.");
  const int status =
      std::as_const(trainer).main(static_cast<int>(pointers.size()), pointers.data());
  if (status != 0) return status;
  if (stepped_alike(data, given.at(3) + "/model.safetensors")) return 0;
  std::cerr << "The trainer's weights differ from those of plain LibTorch.\n";
  return 1;
}
