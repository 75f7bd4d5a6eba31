#pragma once

// A kernel that is wrong on some GPU must not train a wrong model. So before a variant of an
// operator first runs on a GPU, it is compared with its reference on a small problem.
#include <functional>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace lockstep::models::detail {

struct Trial {
  using Tensors = std::vector<at::Tensor>;
  /// Undefined inputs and results are passed over.
  using Operator = std::function<Tensors(const Tensors&)>;

  /// On the CPU. The gradients are compared for those that require one.
  Tensors inputs;
  Operator kernel;
  Operator reference;
};

/// The same values in every run, which leave the program's own generators alone.
class TrialValues {
 public:
  TrialValues();
  at::Tensor operator()(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat,
                        bool requires_grad = true);
  /// Undefined if `model` is, and otherwise of its dtype.
  at::Tensor like(const at::Tensor& model, at::IntArrayRef shape, bool requires_grad = true);

 private:
  at::Generator generator_;
};

/// Throws unless the kernel on `device` agrees with the reference on the CPU, forward and backward.
void run_trial(std::string_view name, const Trial& trial, c10::Device device);

/// Does that once for each GPU and `variant`, which lists all that picks the kernel or its
/// branches. It does nothing for a CPU.
void check_at_first_use(std::string_view name, c10::Device device,
                        std::initializer_list<int64_t> variant,
                        const std::function<std::vector<Trial>(TrialValues&)>& trials);

/// For a `variant`: the dtype, or that there is no such tensor.
inline int64_t dtype_code(const at::Tensor& tensor) {
  return static_cast<int64_t>(tensor.defined() ? tensor.scalar_type() : at::ScalarType::Undefined);
}

}  // namespace lockstep::models::detail
