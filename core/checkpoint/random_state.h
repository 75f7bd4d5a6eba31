#pragma once

#include <ATen/Context.h>

#include <lockstep/core/archive.h>

namespace lockstep::detail {

/// A copy of the state of the default generators of the CPU and of one device.
class RandomState {
 public:
  explicit RandomState(c10::Device device) {
    for (const c10::Device owner : {c10::Device(c10::kCPU), device}) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      const std::scoped_lock lock(generator.mutex());
      states_.try_emplace(c10::DeviceTypeName(owner.type(), true), generator,
                          generator.get_state());
    }
  }

  void restore() {
    for (auto& [name, entry] : states_) {
      const std::scoped_lock lock(entry.first.mutex());
      entry.first.set_state(entry.second);
    }
  }

  /// Seeds the generators themselves. The copy stays as it is.
  void seed(uint64_t value) {
    for (auto& [name, entry] : states_) {
      const std::scoped_lock lock(entry.first.mutex());
      entry.first.set_current_seed(value);
    }
  }

  void checkpoint(Archive& archive) {
    for (auto& [name, entry] : states_) {
      // A run may move between a GPU and the CPU.
      if (!archive.loading() || archive.has(name)) archive.field(name, entry.second);
    }
  }

 private:
  std::map<std::string, std::pair<at::Generator, at::Tensor>> states_;
};

}  // namespace lockstep::detail
