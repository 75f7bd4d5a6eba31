#include <fstream>

#include <ATen/DeviceAccelerator.h>

#include <lockstep/core/replica.h>
#include <lockstep/core/weights.h>

namespace lockstep {
namespace {

int64_t free_bytes(const ProcessGroup& group) {
  if (const c10::Device device = group.device(); !device.is_cpu()) {
    const auto cache = at::accelerator::getDeviceStats(device.index());
    return static_cast<int64_t>(at::accelerator::getMemoryInfo(device.index()).first) +
           cache.reserved_bytes[0].current - cache.allocated_bytes[0].current;
  }
  std::ifstream memory("/proc/meminfo");
  int64_t kibibytes = 0;
  for (std::string word; memory >> word;) {
    if (word == "MemAvailable:") memory >> kibibytes;
  }
  // All ranks may share this host.
  return kibibytes * 1024 / group.size();
}

}  // namespace

Scope unshard(const ProcessGroup& group, const torch::nn::Module& model, int64_t spare_bytes,
              Site site) {
  const std::vector<at::Tensor> parameters = model.parameters();
  const detail::ParameterState* const first =
      parameters.empty() ? nullptr : detail::state_of(parameters[0]);
  const int64_t bytes = first != nullptr ? first->replica.layout().unsharded_bytes() : 0;
  if (bytes > 0 && !group.all(free_bytes(group) - bytes >= spare_bytes, site)) return nullptr;
  return std::make_shared<Scope>(bytes > 0 ? first->replica.layout().unshard() : nullptr);
}

}  // namespace lockstep
