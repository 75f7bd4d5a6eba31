#include <lockstep/core/params/tensor_shard.h>
#include <lockstep/core/replica.h>
#include <lockstep/core/weights.h>
#include <lockstep/io/safetensors.h>
#include <lockstep/nn/script_module.h>

namespace lockstep {

at::Tensor whole_parameter(const ProcessGroup& group, const at::Tensor& parameter) {
  return detail::assemble(group, parameter);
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

void save_weights(const ProcessGroup& group, const torch::nn::Module& model,
                  const std::filesystem::path& path, const io::Metadata& metadata, Site site) {
  const auto state = nn::detail::state_of(model);
  save_weights(group, std::map<std::string, at::Tensor>(state.begin(), state.end()), path, metadata,
               {}, site);
}

void save_weights(const ProcessGroup& group, const torch::jit::Module& model,
                  const std::filesystem::path& path, const io::Metadata& metadata, Site site) {
  save_weights(group, *nn::ScriptModule(model), path, metadata, site);
}

}  // namespace lockstep
