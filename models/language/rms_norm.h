#pragma once

#include <lockstep/models/chain.h>

namespace lockstep::models::detail {

class RmsNorm : public nn::Module {
 public:
  RmsNorm(int64_t features, double eps)
      : weight_(declare("weight", {features}, nn::constant(1))), eps_(eps) {}

  /// Adds the branch, if there is one, and normalises the sum for the next product.
  Normed add_norm(const at::Tensor& x, const at::Tensor& branch = {}) const {
    return detail::add_norm(x, {branch}, norm(product_dtype(x)));
  }

  at::Tensor forward(const at::Tensor& x) const {
    return detail::add_norm(x, {}, norm(x.scalar_type())).normed;
  }

 private:
  Norm norm(at::ScalarType dtype) const {
    return {.weight = weight_, .dtype = dtype, .eps = eps_, .centres = false};
  }

  at::Tensor weight_;
  double eps_;
};

}  // namespace lockstep::models::detail
