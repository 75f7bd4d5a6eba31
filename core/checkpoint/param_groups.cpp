// An optimizer's parameter groups in a checkpoint. Those that the program has built get only their
// rates back, so that a user can change the other options between runs. Those that it had added
// with add_param_group are built again.
#include <fmt/format.h>
#include <torch/optim.h>

#include <lockstep/core/checkpoint/contents.h>
#include <lockstep/core/optimizer.h>

namespace lockstep {
namespace {

namespace optim = torch::optim;

template <class Options>
void transfer_options_as(Archive& archive, optim::OptimizerOptions& untyped) {
  auto* const options = dynamic_cast<Options*>(&untyped);
  if (options == nullptr) return;
#define LOCKSTEP_OPTION(name) \
  if constexpr (requires { options->name(); }) archive.optional_field(#name, options->name())
  LOCKSTEP_OPTION(weight_decay);
  LOCKSTEP_OPTION(momentum);
  LOCKSTEP_OPTION(dampening);
  LOCKSTEP_OPTION(nesterov);
  LOCKSTEP_OPTION(eps);
  LOCKSTEP_OPTION(amsgrad);
  LOCKSTEP_OPTION(alpha);
  LOCKSTEP_OPTION(centered);
  LOCKSTEP_OPTION(lr_decay);
#undef LOCKSTEP_OPTION
  if constexpr (requires { options->betas(); }) {
    archive.optional_field("beta1", std::get<0>(options->betas()));
    archive.optional_field("beta2", std::get<1>(options->betas()));
  }
}

void transfer_options(Archive& archive, optim::OptimizerOptions& options) {
  transfer_options_as<optim::AdamWOptions>(archive, options);
  transfer_options_as<optim::AdamOptions>(archive, options);
  transfer_options_as<optim::SGDOptions>(archive, options);
  transfer_options_as<optim::RMSpropOptions>(archive, options);
  transfer_options_as<optim::AdagradOptions>(archive, options);
}

// The keys of the parameters, each after a letter that says whether it is trainable or frozen.
void save_group(Archive archive, optim::OptimizerParamGroup& group,
                const detail::Contents& contents) {
  std::string lines;
  for (const at::Tensor& parameter : group.params()) {
    const auto key = contents.parameter_keys.find(parameter.unsafeGetTensorImpl());
    if (key == contents.parameter_keys.end()) continue;  // Saving its state will say so.
    lines += fmt::format("{} {}\n", parameter.requires_grad() ? 't' : 'f', key->second);
  }
  archive.field("params", lines);
  transfer_options(archive, group.options());
}

void restore_group(Archive archive, optim::Optimizer& optimizer, const detail::Contents& contents) {
  std::string lines;
  archive.field("params", lines);
  std::vector<at::Tensor> parameters;
  std::istringstream stream(lines);
  for (std::string flag, key; stream >> flag && std::getline(stream.ignore(), key);) {
    const auto found = contents.parameters.find(key);
    if (found == contents.parameters.end()) {
      throw std::invalid_argument(fmt::format(
          "the checkpoint has a parameter group with \"{}\", which is not tracked. Track the model "
          "before its optimizer.",
          key));
    }
    parameters.push_back(found->second.requires_grad_(flag == "t"));
  }
  std::unique_ptr<optim::OptimizerOptions> options = optimizer.defaults().clone();
  transfer_options(archive, *options);
  optimizer.param_groups().emplace_back(std::move(parameters), std::move(options));
}

}  // namespace

void Archive::param_groups(optim::Optimizer& optimizer) {
  auto& groups = optimizer.param_groups();
  std::vector<double> rates;
  for (const auto& group : groups) rates.push_back(group.options().get_lr());
  field("lr", rates);
  const auto name_of = [](size_t index) { return fmt::format("group {}", index); };
  if (!loading()) {
    for (size_t index = 0; index < groups.size(); ++index) {
      save_group(within(name_of(index)), groups[index], *contents_);
    }
    return;
  }

  // If the program has arranged its parameters in other groups this time, it gets no more.
  std::set<const void*> present;
  for (const auto& group : groups) {
    for (const at::Tensor& parameter : group.params())
      present.insert(parameter.unsafeGetTensorImpl());
  }
  while (groups.size() < rates.size() && has(name_of(groups.size()))) {
    restore_group(within(name_of(groups.size())), optimizer, *contents_);
    const auto is_present = [&](const at::Tensor& each) {
      return present.contains(each.unsafeGetTensorImpl());
    };
    if (std::ranges::none_of(groups.back().params(), is_present)) continue;
    groups.pop_back();
    break;
  }
  if (rates.size() != groups.size()) return;
  for (size_t index = 0; index < groups.size(); ++index) {
    groups[index].options().set_lr(rates[index]);
  }
}

}  // namespace lockstep
