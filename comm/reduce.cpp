#include "reduce.h"

#include <array>
#include <cstring>

#include <ATen/OpMathType.h>

namespace lockstep::detail {
namespace {

using SourceSpan = std::span<const std::byte* const>;
using TargetSpan = std::span<std::byte* const>;

// A block stays in the first-level cache while all the sources pass over it.
constexpr size_t kBlock = 1024;

// Sources may lie anywhere in a message, so this assumes no alignment.
template <class T>
at::opmath_type<T> load(const std::byte* source, size_t index) {
  T value;
  std::memcpy(&value, source + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T, class Combine>
void reduce_blocks(SourceSpan sources, TargetSpan targets, size_t elements, Combine combine) {
  alignas(64) std::array<at::opmath_type<T>, kBlock> block;
  for (size_t begin = 0; begin < elements; begin += kBlock) {
    const size_t length = std::min(kBlock, elements - begin);
    // The first pass takes two sources, so that both stream in at once.
    const size_t taken = std::min<size_t>(sources.size(), 2);
    const std::byte* const first = sources[0];
    const std::byte* const second = sources[taken - 1];
    for (size_t i = 0; i < length; ++i) {
      const auto value = load<T>(first, begin + i);
      block[i] = taken == 1 ? value : combine(value, load<T>(second, begin + i));
    }
    for (const std::byte* source : sources.subspan(taken)) {
      for (size_t i = 0; i < length; ++i) block[i] = combine(block[i], load<T>(source, begin + i));
    }
    for (std::byte* target : targets) {
      std::copy_n(block.begin(), length, reinterpret_cast<T*>(target) + begin);
    }
  }
}

template <class T>
void reduce_as(Reduce op, SourceSpan sources, TargetSpan targets, size_t bytes) {
  const size_t elements = bytes / sizeof(T);
  switch (op) {
    case Reduce::sum:
      return reduce_blocks<T>(sources, targets, elements, std::plus<>());
    case Reduce::min:
      return reduce_blocks<T>(sources, targets, elements,
                              [](auto a, auto b) { return b < a || std::isnan(b) ? b : a; });
    case Reduce::max:
      return reduce_blocks<T>(sources, targets, elements,
                              [](auto a, auto b) { return b > a || std::isnan(b) ? b : a; });
  }
}

auto* kernel_for(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return &reduce_as<float>;
    case at::kDouble:
      return &reduce_as<double>;
    case at::kBFloat16:
      return &reduce_as<at::BFloat16>;
    case at::kHalf:
      return &reduce_as<at::Half>;
    case at::kLong:
      return &reduce_as<int64_t>;
    case at::kInt:
      return &reduce_as<int32_t>;
    case at::kByte:
      return &reduce_as<uint8_t>;
    default:
      return decltype(&reduce_as<float>)();
  }
}

}  // namespace

std::string_view name(Reduce op) {
  constexpr std::array kNames{"sum", "min", "max"};
  return kNames.at(static_cast<size_t>(op));
}

bool can_reduce(at::ScalarType dtype) { return kernel_for(dtype) != nullptr; }

void reduce(at::ScalarType dtype, Reduce op, SourceSpan sources, TargetSpan targets, size_t bytes) {
  kernel_for(dtype)(op, sources, targets, bytes);
}

}  // namespace lockstep::detail
