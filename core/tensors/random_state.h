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
  static void seed(c10::Device device, uint64_t value) {
    for_each_generator(device,
                       [&](at::Generator& generator) { generator.set_current_seed(value); });
  }
  /// Whether anything has drawn from the generators since.
  bool has_advanced() const {
    const auto same = [](const auto& one, const auto& other) {
      return std::memcmp(one.second.data_ptr(), other.second.data_ptr(), one.second.nbytes()) == 0;
    };
    return !std::ranges::equal(states_, RandomState(device_).states_, same);
  }

  /// A run may move between a GPU and the CPU, so a checkpoint may lack a generator.
  void checkpoint(auto& archive) {
    for (auto& [name, state] : states_) archive.optional_field(name, state);
  }

 private:
  static void for_each_generator(c10::Device device,
                                 const std::function<void(at::Generator&)>& work) {
    for (const c10::Device owner : {device, c10::Device(at::kCPU)}) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      const std::scoped_lock lock(generator.mutex());
      work(generator);
      if (owner.is_cpu()) return;
    }
  }

  void for_each(const std::function<void(at::Generator&, at::Tensor&)>& work) {
    for_each_generator(device_, [&](at::Generator& generator) {
      work(generator, states_[c10::DeviceTypeName(generator.device().type(), /*lower_case=*/true)]);
    });
  }

  c10::Device device_;
  std::map<std::string, at::Tensor> states_;
};

}  // namespace lockstep::detail
