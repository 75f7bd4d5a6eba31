#pragma once

#include <optional>
#include <ranges>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace c10 {
struct IValue;
}

namespace lockstep::detail {

template <class T>
constexpr bool kShowsTensors =
    std::is_same_v<T, at::Tensor> || requires(T value) { value.tensors(); } ||
    requires(T value) { std::tie(value.data); } || requires(T value) { value.has_value(); } ||
    std::ranges::range<T> || requires { std::tuple_size<T>::value; };

/// Visits the tensors of a nested batch. Numbers, strings and enums are passed over. A struct of
/// your own joins in with a member such as `auto tensors() { return std::tie(image, mask); }`. One
/// without it does not compile, unless `kMaySkip`. A visitor with a member `number` gets the
/// numbers too, and one with a member `script_value` gets TorchScript's values.
template <bool kMaySkip = false, class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  using Plain = std::remove_const_t<T>;
  constexpr bool kVisitsNumbers = requires { visit.number(0.0); };
  const auto visit_all = [&](auto&... members) {
    (for_each_tensor<kMaySkip>(members, visit), ...);
  };
  if constexpr (std::is_same_v<T, at::Tensor>) {
    visit(value);
  } else if constexpr (std::is_arithmetic_v<Plain> && kVisitsNumbers) {
    visit.number(static_cast<double>(value));
  } else if constexpr (std::is_same_v<T, c10::IValue> && requires { visit.script_value(value); }) {
    visit.script_value(value);
  } else if constexpr (requires {
                         std::tuple_size<std::decay_t<decltype(value.tensors())>>::value;
                       }) {
    std::apply(visit_all, value.tensors());
  } else if constexpr (requires { std::tie(value.data, value.target); }) {
    visit_all(value.data, value.target);
  } else if constexpr (requires { std::tie(value.data); }) {
    visit_all(value.data);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) visit_all(*value);
  } else if constexpr (std::ranges::range<T>) {
    // A path, or a JSON value, is a range of itself and would never end.
    using Element = std::ranges::range_value_t<T>;
    if constexpr ((!std::is_arithmetic_v<Element> || kVisitsNumbers) &&
                  !std::is_same_v<Element, Plain>) {
      for (auto&& element : value) visit_all(element);
    }
  } else if constexpr (requires { std::tuple_size<Plain>::value; } &&
                       (!kMaySkip || requires { std::get<0>(value); })) {
    std::apply(visit_all, value);
  } else {
    static_assert(kMaySkip || std::is_scalar_v<Plain>,
                  "lockstep cannot see the tensors in this type. Give it a member such as "
                  "`auto tensors() { return std::tie(image, mask); }`.");
  }
}

}  // namespace lockstep::detail
