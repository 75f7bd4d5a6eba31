#include "class_weights.h"

#include <numeric>

#include <fmt/format.h>

namespace lockstep::trainer {

void ClassWeights::declare(Keys& keys) {
  keys.add("train.class_weights", &rule_).one_of({"balanced"});
  keys.add("train.class_weights", &values_).at_least(0);
  keys.add("train.class_weights", &by_name_).at_least(0);
}

void ClassWeights::resolve(const Config& config, const std::vector<std::string>& classes,
                           const std::function<std::vector<int64_t>()>& count) {
  if (rule_) {
    const std::vector<int64_t> counts = count();
    const auto present = static_cast<double>(std::ssize(counts) - std::ranges::count(counts, 0));
    const auto all = static_cast<double>(std::reduce(counts.begin(), counts.end()));
    values_.clear();
    for (const int64_t own : counts)
      values_.push_back(own > 0 ? all / (present * static_cast<double>(own)) : 1);
  }
  if (values_.empty() && !by_name_.empty()) values_.assign(classes.size(), 1);
  if (!values_.empty() && values_.size() != classes.size()) {
    config.refuse("train.class_weights",
                  fmt::format("it has {} weights, and there are {} classes. Give one for each.",
                              values_.size(), classes.size()));
  }
  for (const auto& [name, weight] : by_name_) {
    const auto found = std::ranges::find(classes, name);
    if (found == classes.end()) {
      config.refuse("train.class_weights",
                    fmt::format("there is no class \"{}\". `trainer check` lists them.", name));
    }
    values_[found - classes.begin()] = weight;
  }
}

const at::Tensor& ClassWeights::beside(const at::Tensor& logits) {
  if (!values_.empty() && (!on_device_.defined() || on_device_.device() != logits.device()))
    on_device_ = at::tensor(values_).to(logits.options());
  return on_device_;
}

}  // namespace lockstep::trainer
