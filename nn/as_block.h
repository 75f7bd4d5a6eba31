#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any.h>

#include <lockstep/nn/block.h>

namespace lockstep::nn {

/// One of LibTorch's modules, or any other, as a `Block`. See `as_block`.
template <class Impl>
class BlockOf : public Impl, public Block {
  using Tensor = at::Tensor;
  static constexpr size_t kMostInputs = 6;

  // Calls the module with the first `given` inputs, or with as many more as it requires.
  template <size_t... kIndex>
  static auto call(Impl& module, const Tensors& inputs, size_t given,
                   std::index_sequence<kIndex...> /*indices*/) {
    constexpr size_t kCount = sizeof...(kIndex);
    constexpr bool kFits = requires { module.forward(inputs[kIndex]...); };
    static_assert(kFits || kCount < kMostInputs,
                  "as_block needs a forward that takes up to six tensors. For any other, derive "
                  "from lockstep::nn::Block.");
    if constexpr (!kFits) {
      return call(module, inputs, given, std::make_index_sequence<kCount + 1>());
    } else {
      if constexpr (kCount < kMostInputs &&
                    requires { module.forward(inputs[kIndex]..., inputs[0]); }) {
        if (given > kCount)
          return call(module, inputs, given, std::make_index_sequence<kCount + 1>());
      }
      if (given <= kCount) return module.forward(inputs[kIndex]...);
      throw std::invalid_argument(c10::str(module.name(), " takes at most ", kCount, " tensors."));
    }
  }

  using Result = decltype(call(std::declval<Impl&>(), {}, 0, std::index_sequence<0>()));

 public:
  explicit BlockOf(std::shared_ptr<const Impl> original)
      : Impl(*original), original_(std::move(original)) {}

  Result forward(const Tensor& input, const Tensor& second = {}, const Tensor& third = {},
                 const Tensor& fourth = {}, const Tensor& fifth = {}, const Tensor& sixth = {}) {
    const Tensors inputs{input, second, third, fourth, fifth, sixth};
    size_t given = inputs.size();
    while (given > 1 && !inputs[given - 1].defined()) --given;
    // The first run also leaves its result here, for the members that are not tensors.
    const auto whole = std::make_shared<Result>();
    const Tensors outputs =
        run(inputs, [this, given, out = std::weak_ptr(whole)](const Tensors& in) {
          Result result = call(*this, in, given, std::index_sequence<0>());
          if (const auto place = out.lock()) *place = result;
          Tensors tensors;
          for_each_output(result, [&](const Tensor& tensor) { tensors.push_back(tensor); });
          return tensors;
        });
    auto next = outputs.begin();
    for_each_output(*whole, [&](Tensor& tensor) { tensor = *next++; });
    return std::move(*whole);
  }

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override {
    return std::make_shared<BlockOf>(std::dynamic_pointer_cast<Impl>(Impl::clone(device)));
  }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(Tensor())}, {2, torch::nn::AnyValue(Tensor())},
                           {3, torch::nn::AnyValue(Tensor())}, {4, torch::nn::AnyValue(Tensor())},
                           {5, torch::nn::AnyValue(Tensor())})

 private:
  template <class Value>
  static void for_each_output(Value& value, const std::function<void(Tensor&)>& visit) {
    if constexpr (std::is_same_v<Value, Tensor>) {
      visit(value);
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      std::apply([&](auto&... members) { (for_each_output(members, visit), ...); }, value);
    }
  }

  /// Its members may have captured its address.
  std::shared_ptr<const Impl> original_;
};

/// The type that `as_block` returns for a module holder, such as `AsBlock<torch::nn::Sequential>`.
template <class Holder>
using AsBlock = torch::nn::ModuleHolder<BlockOf<typename Holder::ContainedType>>;

/// Makes a module a unit of activation checkpointing and full sharding. The result has the module's
/// tensors under the same names, and takes its place.
///
///     model->push_back(lockstep::nn::as_block(torch::nn::TransformerEncoderLayer(64, 4)));
template <class Impl>
torch::nn::ModuleHolder<BlockOf<Impl>> as_block(const torch::nn::ModuleHolder<Impl>& module) {
  return std::make_shared<BlockOf<Impl>>(module.ptr());
}

}  // namespace lockstep::nn
