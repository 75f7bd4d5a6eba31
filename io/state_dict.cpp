#include "state_dict.h"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::io {
namespace {

using Node = Pickle::Value;
using Entries = std::map<std::string_view, const Node*>;

constexpr std::array kUsualKeys{"model", "state_dict", "model_state_dict", "module", "model_state",
                                "net",   "network",    "params",           "weights"};
constexpr std::array kEmaKeys{"model_ema", "state_dict_ema", "ema", "ema_state_dict", "params_ema"};

Entries entries_of(const Node& mapping) {
  Entries entries;
  for (size_t at = 0; mapping.entries != nullptr && at < mapping.entries->size(); at += 2) {
    const Node& key = *(*mapping.entries)[at];
    if (key.kind == Node::Kind::text && key.text.size() <= 1024) {
      entries[key.text] = (*mapping.entries)[at + 1];
    }
  }
  return entries;
}

int64_t count_own_tensors(const Node& mapping) {
  return std::ranges::count_if(
      entries_of(mapping), [](const auto& entry) { return tensor_in(*entry.second) != nullptr; });
}

// At any depth, and of any kind. A pickle may refer to one value many times, and even to itself.
bool has_unseen_tensors(const Node& value, std::set<const Node*>& seen) {
  bool found = false;
  for (std::vector<const Node*> left{&value}; !left.empty();) {
    const Node* const next = left.back();
    left.pop_back();
    if (!seen.insert(next).second) continue;
    found |= next->kind == Node::Kind::reference;
    if (next->items != nullptr) left.insert(left.end(), next->items->begin(), next->items->end());
    if (next->entries != nullptr) {
      left.insert(left.end(), next->entries->begin(), next->entries->end());
    }
  }
  return found;
}

std::string abridged(std::vector<std::string> items) {
  constexpr size_t kMostListed = 12;
  if (items.size() > kMostListed) {
    items[kMostListed] = fmt::format("and {} more", items.size() - kMostListed);
    items.resize(kMostListed + 1);
  }
  return items.empty() ? "none" : fmt::format("{}", fmt::join(items, ", "));
}

std::string list_keys(const Entries& entries) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : entries) keys.push_back(fmt::format("\"{:.80}\"", key));
  return abridged(std::move(keys));
}

// The key that the options ask for, or else the only one that can be meant. It is empty for the
// top.
std::string_view choose_key(const InputFile& file, const Node& root, bool ema) {
  const Entries entries = entries_of(root);
  const auto is_dict = [&](std::string_view key) {
    return entries.contains(key) && count_own_tensors(*entries.at(key)) > 0;
  };
  const auto usual = ema ? std::span<const char* const>(kEmaKeys) : kUsualKeys;
  if (const auto found = std::ranges::find_if(usual, is_dict); found != usual.end()) return *found;
  if (ema) {
    file.refuse(fmt::format("it has no EMA weights under any of: {}. Its keys are: {}.",
                            fmt::join(usual, ", "), list_keys(entries)));
  }
  const int64_t at_top = count_own_tensors(root);
  std::vector<std::string_view> larger;
  std::set<const Node*> counted;
  for (const auto& [key, value] : entries) {
    if (counted.insert(value).second && count_own_tensors(*value) > at_top) larger.push_back(key);
  }
  if (larger.size() == 1) return larger[0];
  if (larger.empty() && at_top > 0) return {};
  file.refuse(fmt::format(
      "it has {}. Its keys are: {}. Choose one with model.weights_key or "
      "WeightsOptions::key, or in Python, save model.state_dict().",
      larger.empty() ? "no state dict at the top or under a usual key" : "several state dicts",
      list_keys(entries)));
}

}  // namespace

const Node* tensor_in(const Node& value) {
  const bool wrapped = value.text.starts_with("torch._utils._rebuild_parameter");
  const Node& inner = value.kind == Node::Kind::call && wrapped ? value[0] : value;
  const bool tensor = inner.text == "torch._utils._rebuild_tensor_v2" ||
                      inner.text == "torch._utils._rebuild_tensor";
  return inner.kind == Node::Kind::call && tensor ? &inner : nullptr;
}

StateDict find_state_dict(const InputFile& file, const Node& root, const WeightsOptions& options) {
  StateDict result;
  std::set<const Node*> seen;
  const auto leave_out = [&](std::string_view key, const Node& value) {
    if (has_unseen_tensors(value, seen)) result.left_out.push_back(fmt::format("{:.80}", key));
  };
  std::string_view rest = options.key.empty() ? choose_key(file, root, options.ema) : options.key;
  Entries entries = entries_of(root);
  while (!rest.empty()) {
    // A key may itself have dots.
    const std::string_view key = entries.contains(rest) ? rest : rest.substr(0, rest.find('.'));
    if (!entries.contains(key)) {
      file.refuse(
          fmt::format("it has no key \"{}\". The keys there are: {}.", key, list_keys(entries)));
    }
    for (const auto& [other, value] : entries) {
      if (other != key) leave_out(other, *value);
    }
    entries = entries_of(*entries.at(key));
    rest.remove_prefix(std::min(rest.size(), key.size() + 1));
  }
  for (const auto& [name, value] : entries) {
    const Node* const call = tensor_in(*value);
    call != nullptr ? void(result.tensors.emplace(name, call)) : leave_out(name, *value);
  }
  if (!result.tensors.empty()) return result;
  file.refuse(fmt::format("it has no tensors under \"{}\". The keys there are: {}.", options.key,
                          list_keys(entries)));
}

void strip_wrappers(TensorFile& file) {
  constexpr std::string_view kCompiled = "._orig_mod.";
  for (auto& [name, tensor] : std::exchange(file.tensors, {})) {
    std::string plain = "." + name;
    for (size_t at = 0; (at = plain.find(kCompiled)) != std::string::npos;) {
      plain.erase(at, kCompiled.size() - 1);
    }
    if (!file.tensors.emplace(plain.substr(1), std::move(tensor)).second) {
      file.left_out.push_back(name);
    }
  }
  const auto is_wrapped = [](const auto& entry) { return entry.first.starts_with("module."); };
  for (int depth = 0; depth < 2 && !file.tensors.empty(); ++depth) {
    if (std::ranges::all_of(file.tensors, is_wrapped)) file = file.under("module");
  }
}

TensorFile TensorFile::under(std::string prefix) const {
  if (!prefix.ends_with('.')) prefix += '.';
  TensorFile result{.path = path, .metadata = metadata, .left_out = left_out};
  std::set<std::string> others;
  // Other names are cut after the first part in which they differ from the prefix.
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) {
      result.tensors.emplace(name.substr(prefix.size()), tensor);
      continue;
    }
    const size_t dot = name.find('.', std::ranges::mismatch(name, prefix).in1 - name.begin());
    others.insert(dot == std::string::npos ? name : name.substr(0, dot + 1) + "*");
  }
  if (result.tensors.empty()) {
    throw std::invalid_argument(fmt::format("{}: no name starts with \"{}\". The names are: {}.",
                                            path.string(), prefix,
                                            abridged({others.begin(), others.end()})));
  }
  result.left_out.insert(result.left_out.end(), others.begin(), others.end());
  return result;
}

}  // namespace lockstep::io
