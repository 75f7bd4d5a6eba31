#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

// Matrix products by the fastest library for this processor, for lockstep's own use. The choice
// follows from the processor, the dtype and the shape, and never from a timing, so a resumed run
// rounds alike.
namespace lockstep::nn::detail {

enum class Library {
  libtorch,  ///< What LibTorch would take: MKL, oneDNN for 16 bits, or cuBLAS.
  onednn,    ///< For fp32 on AMD's processors with AVX-512, where MKL uses only AVX2.
  in_fp32,  ///< For 16 bits on processors without instructions for them, where LibTorch has a plain
            ///< loop.
};

/// For an [m, k] by [k, n] product.
LOCKSTEP_API Library library_for(c10::Device device, at::ScalarType dtype, int64_t m, int64_t k,
                                 int64_t n);

/// a · b + bias, for matrices or batches of them, without a graph.
LOCKSTEP_API at::Tensor product(const at::Tensor& a, const at::Tensor& b,
                                const at::Tensor& bias = {}, std::optional<Library> library = {});
/// The same into a target, which may be a view or of another dtype.
LOCKSTEP_API void product_into(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                               bool adds = false);
/// The same for a batch of products whose results are small, and whose depth may be great.
LOCKSTEP_API void deep_product_into(const at::Tensor& target, const at::Tensor& a,
                                    const at::Tensor& b);
/// a · b in at least fp32, for matrices. The product of bf16 ones is not rounded to its 8 bits
/// first.
LOCKSTEP_API at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b);

/// What lets a linear layer's node save work.
struct LinearShortcuts {
  /// The parameters in the dtype that autocast computes in. They have no graph.
  at::Tensor cast_weight;
  at::Tensor cast_bias;
  /// Gives the memory that the weight's gradient is bound for, if that is free.
  at::Tensor (*gradient_place)(const at::Tensor& weight) = nullptr;
};

/// at::linear and at::conv2d, with those products forward and backward.
LOCKSTEP_API at::Tensor linear(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias, const LinearShortcuts& shortcuts = {});
LOCKSTEP_API at::Tensor conv2d(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias, int64_t stride, int64_t padding,
                               int64_t groups);

}  // namespace lockstep::nn::detail
