#include "module.h"

#include <unordered_set>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/nn/script_module.h>

namespace lockstep::nn {
namespace {

thread_local std::optional<at::ScalarType> placeholder_dtype;

at::Tensor initial_value(at::IntArrayRef shape, const Init& init, const at::Generator& generator) {
  at::Tensor value = at::empty(shape, at::kFloat);
  init(value, generator);
  return value;
}

// FNV-1a, folded because the CPU generator reads only 32 bits of its seed.
uint64_t seed_for(uint64_t seed, const std::string& name) {
  uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : fmt::format("{}/{}", seed, name)) {
    hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3U;
  }
  return hash ^ (hash >> 32);
}

// Its elements overlap. All that `empty_like` reads of strides is their order, so for a layout
// other than the usual one, strides of 1, 2, 3 … carry it.
at::Tensor placeholder(at::IntArrayRef shape, at::ScalarType dtype, at::MemoryFormat layout) {
  const at::Tensor model = at::empty(shape, at::TensorOptions(at::kMeta), layout);
  std::vector<int64_t> strides(shape.size());
  int64_t elements = 1;
  for (size_t dim = 0; dim < shape.size() && !model.is_contiguous(); ++dim) {
    strides[dim] = std::ranges::count_if(
        model.strides(), [&](int64_t stride) { return stride <= model.strides()[dim]; });
    elements += strides[dim] * (shape[dim] - 1);
  }
  return at::full({elements}, NAN, dtype).as_strided(shape, strides).variable_data();
}

bool is_placeholder(const at::Tensor& tensor) {
  if (tensor.dim() == 0 || tensor.numel() == 0 || !tensor.is_floating_point()) return false;
  if (tensor.layout() != at::kStrided) return false;
  if (tensor.numel() > 1 && tensor.is_non_overlapping_and_dense()) return false;
  return std::isnan(tensor.as_strided({}, {}).item<double>());
}

}  // namespace

Init constant(double value) {
  return [value](at::Tensor& tensor, const at::Generator&) { tensor.fill_(value); };
}

Init uniform(double bound) {
  return [bound](at::Tensor& tensor, const at::Generator& generator) {
    tensor.uniform_(-bound, bound, generator);
  };
}

Init normal(double std) {
  return [std](at::Tensor& tensor, const at::Generator& generator) {
    tensor.normal_(0, std, generator);
  };
}

at::Tensor Module::declare(const std::string& name, at::IntArrayRef shape, Init init,
                           at::MemoryFormat layout) {
  at::Tensor value =
      placeholder_dtype
          ? placeholder(shape, *placeholder_dtype, layout)
          : initial_value(shape, init, at::detail::getDefaultCPUGenerator()).contiguous(layout);
  initializers_.emplace(name, std::move(init));
  return register_parameter(name, std::move(value));
}

WithoutStorage::WithoutStorage(at::ScalarType dtype)
    : outer_(std::exchange(placeholder_dtype, dtype)) {}

WithoutStorage::~WithoutStorage() { placeholder_dtype = outer_; }

Weights seeded_weights(const torch::nn::Module& model, uint64_t seed) {
  std::map<std::string, std::pair<std::vector<int64_t>, Init>> declared;
  for (const auto& [prefix, module] : detail::modules_of(model)) {
    const auto* ours = dynamic_cast<const Module*>(module);
    if (ours == nullptr) continue;
    const auto parameters = ours->named_parameters(/*recurse=*/false);
    for (const auto& [name, init] : ours->initializers()) {
      declared[prefix + name] = {parameters[name].sizes().vec(), init};
    }
  }
  return [declared = std::move(declared), seed](const std::string& name) -> at::Tensor {
    const auto found = declared.find(name);
    if (found == declared.end()) return {};
    const auto& [shape, init] = found->second;
    return initial_value(shape, init, at::detail::createCPUGenerator(seed_for(seed, name)));
  };
}

void fill(torch::nn::Module& model, const Weights& weights, c10::Device device) {
  const at::NoGradGuard no_grad;
  const detail::NamedTensors state = detail::state_dict(model);
  const Weights tied = detail::with_ties(state, weights);
  for (const auto& [name, tensor] : detail::without_ties(state))
    detail::fill_tensor(name, tensor, tied, device);
}

namespace detail {

at::Tensor value_for(const std::string& name, const at::Tensor& tensor, const Weights& weights) {
  at::Tensor value = weights ? weights(name) : at::Tensor();
  if (!value.defined() && is_placeholder(tensor)) {
    throw std::invalid_argument(fmt::format(
        "\"{}\" was built without storage and has no value. Give the model its weights.", name));
  }
  if (!value.defined()) return tensor;
  if (value.sizes() != tensor.sizes()) {
    throw std::invalid_argument(fmt::format("\"{}\" is {} in the model but {} in its weights.",
                                            name, tensor.sizes(), value.sizes()));
  }
  return value;
}

void fill_tensor(const std::string& name, const at::Tensor& tensor, const Weights& weights,
                 c10::Device device) {
  const at::Tensor value = value_for(name, tensor, weights);
  if (value.is_same(tensor) && tensor.device() == device) return;
  if (tensor.layout() != at::kStrided) {
    tensor.set_data(value.to(device, tensor.scalar_type()).to_sparse(tensor.layout()));
    return;
  }
  // empty_like keeps a layout such as channels-last.
  tensor.set_data(at::empty_like(tensor, tensor.options().device(device)).copy_(value));
}

Weights with_ties(const NamedTensors& state, Weights weights) {
  if (!weights) return {};
  std::map<const void*, std::string> first_names;
  std::multimap<std::string, std::string> other_names;
  for (const auto& [name, tensor] : state) {
    const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name);
    if (!is_new) other_names.emplace(first->second, name);
  }
  return [weights = std::move(weights), other_names](const std::string& name) {
    at::Tensor value = weights(name);
    auto [other, end] = other_names.equal_range(name);
    for (; other != end && !value.defined(); ++other) value = weights(other->second);
    return value;
  };
}

NamedTensors without_ties(NamedTensors tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const auto& entry) {
    return !seen.insert(entry.second.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

std::vector<std::pair<std::string, torch::nn::Module*>> modules_of(const torch::nn::Module& model) {
  // Module::modules() has the same habit of handing out its children as mutable.
  std::vector<std::pair<std::string, torch::nn::Module*>> modules{
      {"", const_cast<torch::nn::Module*>(&model)}};
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    modules.emplace_back(item.key() + ".", item.value().get());
  }
  return modules;
}

std::vector<torch::nn::Module*> batch_norms_of(const torch::nn::Module& model) {
  std::vector<torch::nn::Module*> layers;
  for (const auto& [prefix, module] : modules_of(model)) {
    if (module->named_buffers(/*recurse=*/false).contains("running_mean")) layers.push_back(module);
  }
  return layers;
}

NamedTensors state_dict(const torch::nn::Module& model) {
  for (const auto& [prefix, module] : modules_of(model)) {
    if (const auto* const script = module->as<ScriptModule>()) script->refresh_buffers();
  }
  auto state = model.named_parameters().pairs();
  std::ranges::move(model.named_buffers().pairs(), std::back_inserter(state));
  return state;
}

}  // namespace detail
}  // namespace lockstep::nn
