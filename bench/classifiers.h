#pragma once

#include <torch/nn/modules/container/any.h>

#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/vm_unet.h>
#include <lockstep/models/vmamba.h>

namespace lockstep::bench {

/// A model without storage, by the name that inputs.py gives it.
inline torch::nn::AnyModule make_model(const std::string& name) {
  const nn::WithoutStorage later;
  if (name.starts_with("resnet")) {
    return torch::nn::AnyModule(models::ResNet(models::ResNetOptions{std::stoi(name.substr(6))}));
  }
  if (name == "vmamba") return torch::nn::AnyModule(models::VMamba(models::VMambaOptions{}));
  if (name == "vm-unet")
    return torch::nn::AnyModule(
        models::VmUnet(models::VmUnetOptions{.drop_path = 0, .num_classes = 10}));
  const std::map<std::string, std::vector<int64_t>> hidden{{"mlp-small", {512, 256}},
                                                           {"mlp-large", {1536, 1536, 1024}}};
  return torch::nn::AnyModule(models::Mlp(models::MlpOptions{.hidden = hidden.at(name)}));
}

}  // namespace lockstep::bench
