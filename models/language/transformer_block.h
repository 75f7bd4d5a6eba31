#pragma once

#include <lockstep/models/language/rms_norm.h>

namespace lockstep::models::detail {

/// The cosines and sines of each token's rotary angles, as [tokens, 1, head_dim / 2].
struct Rotation {
  Rotation(const at::Tensor& angles, at::ScalarType dtype)
      : cos(angles.cos().to(dtype).unsqueeze(1)), sin(angles.sin().to(dtype).unsqueeze(1)) {}

  /// Of [tokens, heads, head_dim].
  at::Tensor operator()(const at::Tensor& x) const {
    return rope(x.unsqueeze(0), cos, sin).squeeze(0);
  }

  at::Tensor cos;
  at::Tensor sin;
};

/// How fast each pair of `channels` turns, in fp32.
inline at::Tensor rotary_speeds(double theta, int64_t channels, c10::Device device) {
  return 1 / at::pow(theta,
                     at::arange(0, channels, 2, at::dtype(at::kFloat).device(device)) / channels);
}

/// Takes queries, keys and values as [tokens, heads, head_dim], and returns the queries' shape.
/// There may be fewer heads of keys and values.
using Attend =
    std::function<at::Tensor(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v)>;

/// Attention and a SwiGLU, each behind an RMSNorm, on [tokens, hidden]. The tokens of all sequences
/// lie end to end, so nothing is computed for padding.
class TransformerBlock : public nn::Module, public nn::Block {
 public:
  at::Tensor forward(const at::Tensor& stream, const Rotation& rotate, const Attend& attend) {
    return run({stream}, [this, rotate, attend](const Tensors& in) {
      const auto [input, normed] = before_attention_->add_norm(in[0]);
      const auto [q, k, v] = project(normed);
      const at::Tensor mixed = output_(attend(rotate(q), rotate(k), v).flatten(1));
      const auto [x, for_mlp] = before_mlp_->add_norm(input, mixed);
      return x + down_(swiglu(gate_(for_mlp), up_(for_mlp)));
    });
  }

 protected:
  /// The queries, keys and values, before their rotation.
  virtual std::array<at::Tensor, 3> project(const at::Tensor& x) = 0;

  void add_mlp(int64_t hidden, int64_t intermediate, bool bias) {
    const auto mlp = folder(*this, "mlp");
    gate_ = mlp->register_module("gate_proj", linear(hidden, intermediate, bias));
    up_ = mlp->register_module("up_proj", linear(hidden, intermediate, bias));
    down_ = mlp->register_module("down_proj", linear(intermediate, hidden, bias));
  }

  std::shared_ptr<RmsNorm> before_attention_;
  nn::Linear output_ = nullptr;
  std::shared_ptr<RmsNorm> before_mlp_;

 private:
  nn::Linear gate_ = nullptr, up_ = nullptr, down_ = nullptr;
};

}  // namespace lockstep::models::detail
