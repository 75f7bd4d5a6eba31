#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/devices.h>
#include <lockstep/core/params/broadcast.h>
#include <lockstep/core/params/tensor_shard.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {

void audit_devices(c10::Device device, const torch::nn::Module& model, const NamedTensors& inputs) {
  constexpr size_t kMostNamed = 5;
  std::vector<std::string> strays;
  const auto check = [&](const std::string& what, const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.device() == device) return;
    strays.push_back(fmt::format("{} is on {}", what, tensor.device().str()));
  };
  for (const auto& item : model.named_parameters()) {
    check(fmt::format("parameter \"{}\"", item.key()), item.value());
  }
  for (const auto& item : model.named_buffers()) {
    check(fmt::format("buffer \"{}\"", item.key()), item.value());
  }
  const bool model_strays = !strays.empty();
  for (const auto& [name, tensor] : inputs) check(name, tensor);
  if (strays.empty()) return;
  if (strays.size() > kMostNamed + 1) {
    strays[kMostNamed] = fmt::format("and {} more are elsewhere", strays.size() - kMostNamed);
    strays.resize(kMostNamed + 1);
  }
  throw std::invalid_argument(fmt::format(
      "{}, but this rank's device is {}. {}", fmt::join(strays, ", "), device.str(),
      model_strays ? "Call model->to(group.device())." : "Move it with group.to_device(batch)."));
}

void make_frozen_copy(const ProcessGroup& group, const torch::nn::Module& model,
                      torch::nn::Module& twin, Site site) {
  const at::NoGradGuard no_grad;
  const auto originals = nn::detail::state_of(model);
  const auto copies = nn::detail::state_of(twin);
  group.together(
      [&] {
        const auto [original, copy] =
            std::ranges::mismatch(originals, copies, [](const auto& one, const auto& other) {
              return one.first == other.first && one.second.sizes() == other.second.sizes() &&
                     !one.second.is_same(other.second);
            });
        if (original == originals.end() && copy == copies.end()) return;
        throw std::invalid_argument(fmt::format(
            "frozen_copy: \"{}\" differs in name or shape between the two models, or they share "
            "it. Build the second one anew, like the first.",
            (original != originals.end() ? original : copy)->first));
      },
      site);
  std::vector<at::Tensor> tensors;
  for (size_t index = 0; index < copies.size(); ++index) {
    const at::Tensor& copy = tensors.emplace_back(copies[index].second);
    const at::Tensor value = assemble(group, originals[index].second);
    copy.set_requires_grad(false);
    copy.set_data(value.to(group.device(), value.scalar_type(), false, /*copy=*/true));
  }
  broadcast_tensors(group.communicator(), tensors, 0, {.label = "frozen_copy", .site = site});
  twin.eval();
}

}  // namespace lockstep::detail
