#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

namespace lockstep::nn {

/// Marks a module as a unit that can be recomputed in backward, or fetched just before its use.
/// C++ modules have no forward hooks, so a block passes its work through `run`:
///
///     struct LayerImpl : torch::nn::Module, lockstep::nn::Block {
///       Tensor forward(const Tensor& x) {
///         return run({x}, [this](const Tensors& in) { return in[0] + mlp(in[0]); });
///       }
///     };
///
/// The block's parameters may be touched only inside the body.
class LOCKSTEP_API Block {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// It may run again during backward, so it must capture by value.
  using Body = std::function<at::Tensor(const Tensors&)>;
  using BodyWithOutputs = std::function<Tensors(const Tensors&)>;

  /// For lockstep's own use: what runs around the body, outermost first.
  struct Wrappers {
    using Wrapper = std::function<Tensors(const Tensors&, const BodyWithOutputs&)>;

    Wrapper sharding;
    Wrapper recomputation;
    mutable bool have_run = false;
  };

  Block() = default;
  /// A clone starts without wrappers, which refer to the original.
  Block(const Block& /*other*/) {}
  Block& operator=(const Block& /*other*/) { return *this; }  // NOLINT(*-self-assignment)
  virtual ~Block() = default;

  Wrappers& wrappers() { return wrappers_; }

 protected:
  at::Tensor run(const Tensors& inputs, const Body& body) const {
    if (!wrappers_.sharding && !wrappers_.recomputation) return body(inputs);
    return run(inputs, [body](const Tensors& given) { return Tensors{body(given)}; })[0];
  }

  /// The same for a body with several outputs.
  Tensors run(const Tensors& inputs, const BodyWithOutputs& body) const {
    if (wrappers_.recomputation) std::atomic_ref(wrappers_.have_run) = true;
    const auto inner = [&](const Tensors& given) {
      return wrappers_.recomputation ? wrappers_.recomputation(given, body) : body(given);
    };
    return wrappers_.sharding ? wrappers_.sharding(inputs, inner) : inner(inputs);
  }

 private:
  Wrappers wrappers_;
};

}  // namespace lockstep::nn
