#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/params/tensor_shard.h>
#include <lockstep/core/replica.h>
#include <lockstep/core/weights.h>
#include <lockstep/io/safetensors.h>

namespace lockstep {
namespace {

std::string list(const char* title, std::vector<std::string> items) {
  constexpr size_t kMostListed = 6;
  const size_t count = items.size();
  if (count == 0) return {};
  if (count > kMostListed) {
    items.resize(kMostListed);
    items.emplace_back("…");
  }
  return fmt::format("\n  {} ({}): {}", title, count, fmt::join(items, ", "));
}

// Linear weights are sometimes stored as 1×1 convolutions.
bool fits(at::IntArrayRef stored, at::IntArrayRef wanted) {
  while (stored.size() > wanted.size() && stored.back() == 1)
    stored = stored.slice(0, stored.size() - 1);
  return stored == wanted;
}

}  // namespace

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

MatchedWeights match_weights(const torch::nn::Module& model, const io::TensorFile& file,
                             const std::string& head) {
  auto unused = file.tensors;
  std::map<std::string, io::StoredTensor> matched;
  MatchedWeights result;
  std::vector<std::string> absent;
  std::vector<std::string> misshapen;
  const auto state = nn::detail::state_of(model);
  // A tied tensor is missing only if the file has none of its names.
  std::set<const void*> accounted_for;
  for (const auto& [name, tensor] : state) {
    if (unused.contains(name)) accounted_for.insert(tensor.unsafeGetTensorImpl());
  }
  for (const auto& [name, tensor] : state) {
    const bool in_head = !head.empty() && name.starts_with(head);
    const bool tied = !accounted_for.insert(tensor.unsafeGetTensorImpl()).second;
    auto entry = unused.extract(name);
    if (!entry) {
      // Older files have no such counter, and nothing depends on it.
      if (tied || name.ends_with(".num_batches_tracked")) continue;
      (in_head ? result.replaced : absent).push_back(name);
      continue;
    }
    std::vector<int64_t>& shape = entry.mapped().shape;
    if (fits(shape, tensor.sizes())) {
      shape = tensor.sizes().vec();
      matched.insert(std::move(entry));
    } else if (in_head && !shape.empty() &&
               fits(at::IntArrayRef(shape).slice(1), tensor.sizes().slice(1))) {
      result.replaced.push_back(name);
    } else {
      misshapen.push_back(
          fmt::format("{} is {} here but {} in the file", name, tensor.sizes(), shape));
    }
  }
  if (!absent.empty() || !misshapen.empty() || !unused.empty()) {
    const auto names = std::views::keys(unused);
    throw std::invalid_argument(fmt::format(
        "{}: {}{}{}{}\nChoose the model that these weights were made for.", file.path.string(),
        matched.empty() && misshapen.empty() ? "no name in this file matches the model."
                                             : "these weights do not fit the model.",
        list("of another shape", misshapen), list("not in the file", absent),
        list("not in the model", {names.begin(), names.end()})));
  }
  result.weights =
      nn::detail::with_ties(model, [matched = std::move(matched)](const std::string& name) {
        const auto found = matched.find(name);
        return found == matched.end() ? at::Tensor() : found->second.read();
      });
  return result;
}

}  // namespace lockstep
