#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/process_exit.h>
#include <lockstep/core/weights.h>

namespace lockstep {
namespace {

std::string abridge(std::vector<std::string> items) {
  constexpr size_t kMostListed = 6;
  if (items.size() > kMostListed) {
    items.resize(kMostListed);
    items.emplace_back("…");
  }
  return fmt::format("{}", fmt::join(items, ", "));
}

std::string list(const char* title, const std::vector<std::string>& items) {
  return items.empty() ? "" : fmt::format("\n  {} ({}): {}", title, items.size(), abridge(items));
}

// Linear weights are sometimes stored as 1×1 convolutions.
bool fits(at::IntArrayRef stored, at::IntArrayRef wanted) {
  while (stored.size() > wanted.size() && stored.back() == 1)
    stored = stored.slice(0, stored.size() - 1);
  return stored == wanted;
}

}  // namespace

io::TensorFile strip_prefix(const ModelView& model, const io::TensorFile& file) {
  const auto state = model.state_dict();
  const std::map<std::string_view, at::Tensor> wanted(state.begin(), state.end());
  // How many of the model's tensors follow each prefix. Without a prefix, the name is enough.
  std::map<std::string_view, size_t> counts{{"", 0}};
  for (const auto& [whole_name, stored] : file.tensors) {
    const std::string_view name = whole_name;
    size_t start = 0;
    do {
      const auto found = wanted.find(name.substr(start));
      if (found != wanted.end() && (start == 0 || fits(stored.shape, found->second.sizes()))) {
        ++counts[name.substr(0, start)];
      }
      start = name.find('.', start) + 1;
    } while (start != 0);
  }
  const size_t most = std::ranges::max(std::views::values(counts));
  std::vector<std::string> best;
  for (const auto& [prefix, count] : counts) {
    if (count == most) best.emplace_back(prefix);
  }
  if (best[0].empty()) return file;
  // Beside its EMA or its teacher, the model itself has one of these names.
  for (const char* usual : {"model.", "module.", "backbone.", "net."}) {
    if (std::ranges::count(best, usual) > 0) return file.under(usual);
  }
  if (best.size() == 1) return file.under(best[0]);
  throw std::invalid_argument(
      fmt::format("{}: the model's names are there under several prefixes: {}. Choose one with "
                  "model.weights_prefix or WeightsOptions::prefix.",
                  file.path.string(), abridge(best)));
}

MatchedWeights match_weights(const ModelView& model, const io::TensorFile& whole_file,
                             const std::string& head) {
  const io::TensorFile file = strip_prefix(model, whole_file);
  auto unused = file.tensors;
  std::map<std::string, io::StoredTensor> matched;
  MatchedWeights result;
  std::vector<std::string> absent;
  std::vector<std::string> misshapen;
  const auto state = model.state_dict();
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
  if (!file.left_out.empty()) {
    detail::print_on_rank_zero(fmt::format("note: {} has more tensors, which are left out: {}.",
                                           file.path.string(), abridge(file.left_out)));
  }
  result.weights =
      nn::detail::with_ties(state, [matched = std::move(matched)](const std::string& name) {
        const auto found = matched.find(name);
        return found == matched.end() ? at::Tensor() : found->second.read();
      });
  return result;
}

}  // namespace lockstep
