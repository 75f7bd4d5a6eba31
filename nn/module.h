#pragma once

#include <functional>
#include <map>
#include <optional>

#include <torch/nn/module.h>

#include <lockstep/export.h>

namespace lockstep::nn {

/// Fills a new fp32 tensor on the CPU, taking any random numbers from the generator.
using Init = std::function<void(at::Tensor&, const at::Generator&)>;

LOCKSTEP_API Init constant(double value);
/// Uniform on ±bound.
LOCKSTEP_API Init uniform(double bound);
LOCKSTEP_API Init normal(double std);

/// A module that knows how each of its parameters starts. Such a model can be built without
/// storage and filled later, one tensor at a time, each seeded by its name alone.
class LOCKSTEP_API Module : public torch::nn::Module {
 public:
  /// The initialisers of this module's own parameters.
  const std::map<std::string, Init>& initializers() const { return initializers_; }

 protected:
  /// Registers a parameter and, unless a `WithoutStorage` lives, initialises it.
  at::Tensor declare(const std::string& name, at::IntArrayRef shape, Init init,
                     at::MemoryFormat layout = at::MemoryFormat::Contiguous);

 private:
  std::map<std::string, Init> initializers_;
};

/// While it lives, the parameters that this thread declares have a shape and a dtype, but take next
/// to no memory and read as NaN. `fill` gives them values.
class LOCKSTEP_API WithoutStorage {
 public:
  explicit WithoutStorage(at::ScalarType dtype = at::kFloat);
  WithoutStorage(const WithoutStorage&) = delete;
  WithoutStorage& operator=(const WithoutStorage&) = delete;
  ~WithoutStorage();

 private:
  std::optional<at::ScalarType> outer_;
};

/// Gives the value of the parameter or buffer with that name, or an undefined tensor to leave it.
using Weights = std::function<at::Tensor(const std::string& name)>;

/// Initial values for the declared parameters. They depend on the seed and the name alone.
LOCKSTEP_API Weights seeded_weights(const torch::nn::Module& model, uint64_t seed);

/// Moves the model to `device` one tensor at a time, with the values from `weights`. A tied
/// tensor's value may come under any of its names.
LOCKSTEP_API void fill(torch::nn::Module& model, const Weights& weights,
                       c10::Device device = c10::kCPU);

namespace detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// `weights(name)`, or else `tensor` itself. Throws if the shape is wrong or neither has a value.
LOCKSTEP_API at::Tensor value_for(const std::string& name, const at::Tensor& tensor,
                                  const Weights& weights);

/// Gives `tensor` the value from `value_for`, on `device`. It keeps its dtype and layout.
LOCKSTEP_API void fill_tensor(const std::string& name, const at::Tensor& tensor,
                              const Weights& weights, c10::Device device);

/// The same weights, in which a tied tensor's value is found under any of its names.
LOCKSTEP_API Weights with_ties(const NamedTensors& state, Weights weights);

/// The same tensors, with each tied one under its first name alone.
LOCKSTEP_API NamedTensors without_ties(NamedTensors tensors);

/// The model and every module in it, with their names as prefixes: "", "layers.", "layers.0." …
LOCKSTEP_API std::vector<std::pair<std::string, torch::nn::Module*>> modules_of(
    const torch::nn::Module& model);

/// The layers of any class that keep running statistics.
LOCKSTEP_API std::vector<torch::nn::Module*> batch_norms_of(const torch::nn::Module& model);

/// The parameters, then the buffers. A tied one is listed under each of its names.
LOCKSTEP_API NamedTensors state_dict(const torch::nn::Module& model);

}  // namespace detail
}  // namespace lockstep::nn
