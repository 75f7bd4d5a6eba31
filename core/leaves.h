#pragma once

#include <functional>
#include <span>

#include <ATen/core/ivalue.h>

#include <lockstep/comm/to_device.h>
#include <lockstep/export.h>

// Takes the arguments and the result of a forward apart into tensors, and puts them together again.
namespace lockstep::detail {

/// The tensors and the numbers in the arguments of a forward, or in its result.
struct Leaves {
  std::vector<at::Tensor> tensors;
  std::vector<double> numbers;
  /// Those of the arguments that are lists of anything but tensors or characters. For a result,
  /// a frontend may give those of all its lists.
  std::vector<int64_t> lengths_of_lists = {};
};

/// A visitor for `for_each_tensor` that calls `edit` on each tensor, and notes the numbers.
struct LOCKSTEP_API LeafVisitor {
  void operator()(at::Tensor& tensor) const {
    if (tensor.defined()) edit(tensor);
  }
  void number(double value) const {
    if (numbers != nullptr) numbers->push_back(value);
  }
  /// It replaces the containers, which the caller's value shares.
  void script_value(c10::IValue& value) const;

  std::function<void(at::Tensor&)> edit;
  std::vector<double>* numbers = nullptr;
};

template <bool kMaySkip, class T>
void add_leaves(T& value, Leaves& leaves) {
  const auto add = [&](at::Tensor& tensor) { leaves.tensors.push_back(tensor); };
  for_each_tensor<kMaySkip>(value, LeafVisitor{add, &leaves.numbers});
}

template <class T>
void replace_tensors(T& value, std::span<const at::Tensor>& next) {
  const auto replace = [&](at::Tensor& tensor) {
    tensor = next.front();
    next = next.subspan(1);
  };
  for_each_tensor</*kMaySkip=*/true>(value, LeafVisitor{replace});
}

/// One argument of a forward, which was passed as a `Given`. The model gets a copy of it with this
/// rank's rows, or the argument itself if it can hold no tensor.
template <class Given, class Plain = std::decay_t<Given>>
class Argument {
  static constexpr bool kIsCopied = std::is_same_v<Plain, c10::IValue> ||
                                    (kShowsTensors<Plain> && std::copy_constructible<Plain> &&
                                     !std::ranges::borrowed_range<Plain>);
  static constexpr bool kIsAssignable = kIsCopied && std::is_same_v<Given, Plain&>;

 public:
  Argument(std::remove_reference_t<Given>& given, Leaves& inputs) : given_(given), own_(given) {
    [[maybe_unused]] const size_t tensors_before = inputs.tensors.size();
    if constexpr (kIsCopied || std::is_arithmetic_v<Plain>)
      add_leaves</*kMaySkip=*/true>(own_, inputs);
    if constexpr (std::ranges::sized_range<Plain>) {
      using Entry = std::ranges::range_value_t<Plain>;
      if (!std::is_same_v<Entry, char> && inputs.tensors.size() == tensors_before)
        inputs.lengths_of_lists.push_back(std::ranges::ssize(given));
    }
  }

  void take_rows(std::span<const at::Tensor>& next) {
    if constexpr (kIsCopied) {
      own_ = given_;
      const auto before = next;
      replace_tensors(own_, next);
      rows_ = before.first(before.size() - next.size());
    }
  }
  auto& get() { return own_; }

  /// If the model has assigned other tensors through a reference, those are outputs too.
  void add_if_assigned(Leaves& outputs) {
    if constexpr (kIsAssignable) {
      Leaves now;
      add_leaves</*kMaySkip=*/true>(own_, now);
      if (std::ranges::equal(now.tensors, rows_, &at::Tensor::is_same)) return;
      outputs.tensors.insert(outputs.tensors.end(), now.tensors.begin(), now.tensors.end());
      if (!assigned_) assigned_.emplace(own_);
    }
  }
  void assign(std::span<const at::Tensor>& next) {
    if constexpr (kIsAssignable) {
      if (assigned_) replace_tensors(given_ = *assigned_, next);
    }
  }

 private:
  std::remove_reference_t<Given>& given_;
  std::conditional_t<kIsCopied, Plain, std::remove_reference_t<Given>&> own_;
  std::span<const at::Tensor> rows_;
  std::conditional_t<kIsAssignable, std::optional<Plain>, bool> assigned_ = {};
};

}  // namespace lockstep::detail
