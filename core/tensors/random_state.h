#pragma once

#include <map>

#include <ATen/Context.h>

namespace lockstep::detail {

/// A copy of the state of the default generators of the CPU and of one device.
class RandomState {
 public:
  explicit RandomState(c10::Device device) : device_(device) {
    for_each([](at::Generator& generator, at::Tensor& state) { state = generator.get_state(); });
  }

  void restore() {
    for_each([](at::Generator& generator, at::Tensor& state) { generator.set_state(state); });
  }
  /// Seeds the generators themselves. The copy stays as it is.
  void seed(uint64_t value) {
    for_each([&](at::Generator& generator, at::Tensor&) { generator.set_current_seed(value); });
  }
  /// Whether anything has drawn from the CPU's generator since.
  bool cpu_has_advanced() const {
    return !RandomState(at::kCPU).states_["cpu"].equal(states_.at("cpu"));
  }

  /// A run may move between a GPU and the CPU, so a checkpoint may lack a generator.
  void checkpoint(auto& archive) {
    for (auto& [name, state] : states_) archive.optional_field(name, state);
  }

 private:
  void for_each(const std::function<void(at::Generator&, at::Tensor&)>& work) {
    for (const c10::Device owner : {device_, c10::Device(at::kCPU)}) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      const std::scoped_lock lock(generator.mutex());
      work(generator, states_[c10::DeviceTypeName(owner.type(), /*lower_case=*/true)]);
      if (owner.is_cpu()) return;
    }
  }

  c10::Device device_;
  std::map<std::string, at::Tensor> states_;
};

}  // namespace lockstep::detail
