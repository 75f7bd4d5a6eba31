#include <fstream>

#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/params/replica.h>
#include <lockstep/core/tensors/across_ranks.h>
#include <lockstep/core/weights.h>
#include <lockstep/io/safetensors.h>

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

Scope unshard(const ProcessGroup& group, const ModelView& model, int64_t spare_bytes, Site site) {
  const detail::NamedTensors parameters = model.parameters();
  const auto* const first =
      parameters.empty() ? nullptr : detail::find_parameter(parameters[0].second);
  if (first == nullptr) return detail::defer([] {});
  return first->replica.layout->unshard(
      [&](int64_t bytes) { return group.all(free_bytes(group) - bytes >= spare_bytes, site); });
}

at::Tensor whole_parameter(const ProcessGroup& group, const at::Tensor& parameter) {
  return detail::assemble(group, parameter);
}

bool detail::is_sliced(const at::Tensor& parameter) { return !shard_of(parameter).is_whole(); }

void detail::write_slice(const at::Tensor& parameter, const at::Tensor& whole) {
  const PlainOperators plain;
  shard_of(parameter).copy_from(whole);
}

void save_weights(const ProcessGroup& group, const std::map<std::string, at::Tensor>& tensors,
                  const std::filesystem::path& path, const io::Metadata& metadata,
                  const nn::Weights& values, Site site) {
  detail::ReplicaSet replicas;
  for (const auto& [name, tensor] : tensors) replicas.add(tensor);
  replicas.check_before_saving(site);
  const Scope slow = group.slow_section("writing " + path.string(), site);
  std::optional<io::SafetensorsWriter> writer;
  const auto on_rank_zero = [&](const std::function<void()>& work) {
    group.together(group.rank() == 0 ? work : [] {}, site);
  };
  io::Metadata all = metadata;
  all.emplace("format", "pt");
  on_rank_zero([&] { writer.emplace(path, tensors, all); });
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor whole = values ? values(name) : whole_parameter(group, tensor);
    on_rank_zero(
        [&] { writer->append(whole.to_dense().to(tensor.scalar_type()).expand(tensor.sizes())); });
  }
  on_rank_zero([&] { writer->commit(); });
}

void save_weights(const ProcessGroup& group, const ModelView& model,
                  const std::filesystem::path& path, const io::Metadata& metadata, Site site) {
  const auto state = model.state_dict();
  save_weights(group, std::map<std::string, at::Tensor>(state.begin(), state.end()), path, metadata,
               {}, site);
}

void detail::make_frozen_copy(const ProcessGroup& group, const ModelView& model,
                              const ModelView& frozen, Site site) {
  const at::NoGradGuard no_grad;
  const auto originals = model.state_dict();
  const auto copies = frozen.state_dict();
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
  frozen.root().train(false);
}

}  // namespace lockstep
