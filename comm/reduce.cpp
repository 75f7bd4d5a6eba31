#include "reduce.h"

#include <array>
#include <cstring>

#include <ATen/OpMathType.h>

#include <lockstep/comm/wide_vectors.h>

namespace lockstep::detail {
namespace {

// Short blocks let the loads of one overlap the arithmetic of the one before.
constexpr size_t kBlock = 128;
constexpr size_t kPrefetchBytes = 2048;

struct Operands {
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> targets;
  size_t bytes;
  float* culprits;
};

// Sources may lie anywhere in a message, so this assumes no alignment.
template <class T>
at::opmath_type<T> load(const std::byte* source, size_t index) {
  T value;
  std::memcpy(&value, source + (index * sizeof(T)), sizeof(T));
  return value;
}

// Unlike std::all_of over std::isfinite, this vectorises.
template <class T, class Value>
bool fit(size_t length, const Value& value) {
  const at::opmath_type<T> most = std::numeric_limits<T>::max();
  int outside = 0;
  for (size_t i = 0; i < length; ++i) outside |= !(std::abs(value(i)) <= most);
  return outside == 0;
}

// If every source is finite and only their sum is not, they all are to blame.
template <class T>
void blame(const Operands& in, size_t begin, size_t length) {
  bool found = false;
  for (size_t index = 0; index < in.sources.size(); ++index) {
    if (fit<T>(length, [&](size_t i) { return load<T>(in.sources[index], begin + i); })) continue;
    in.culprits[index] = 1;
    found = true;
  }
  if (!found) std::fill_n(in.culprits, in.sources.size(), 1);
}

// `length` is a std::integral_constant for all blocks but the last, so that its loops are unrolled.
template <class T, class Length, class Combine>
[[gnu::always_inline]] inline void reduce_block(const Operands& in, size_t begin, Length length,
                                                Combine combine) {
  alignas(64) std::array<at::opmath_type<T>, kBlock> block;
  for (size_t i = 0; i < length; ++i) block[i] = load<T>(in.sources[0], begin + i);
  for (const std::byte* source : in.sources.subspan(1)) {
    for (size_t i = 0; i < length; ++i) block[i] = combine(block[i], load<T>(source, begin + i));
  }
  if constexpr (!std::is_integral_v<T>) {
    if (in.culprits != nullptr && !fit<T>(length, [&](size_t i) { return block[i]; })) {
      blame<T>(in, begin, length);
    }
  }
  for (std::byte* target : in.targets) {
    for (size_t i = 0; i < length; ++i) reinterpret_cast<T*>(target)[begin + i] = block[i];
  }
}

template <class T, class Combine>
[[gnu::always_inline]] inline void reduce_blocks(const Operands& in, Combine combine) {
  const size_t elements = in.bytes / sizeof(T);
  for (size_t line = 0; line < std::min(kPrefetchBytes, in.bytes); line += 64) {
    for (const std::byte* source : in.sources) __builtin_prefetch(source + line);
  }
  size_t begin = 0;
  for (; begin + kBlock <= elements; begin += kBlock) {
    const size_t ahead = (begin * sizeof(T)) + kPrefetchBytes;
    for (size_t line = ahead; line < std::min(ahead + (kBlock * sizeof(T)), in.bytes); line += 64) {
      for (const std::byte* source : in.sources) __builtin_prefetch(source + line, 0, 2);
    }
    reduce_block<T>(in, begin, std::integral_constant<size_t, kBlock>(), combine);
  }
  reduce_block<T>(in, begin, elements - begin, combine);
}

template <class T>
void reduce_as(Reduce op, const Operands& in) {
  switch (op) {
    case Reduce::sum:
      return with_wide_vectors([&] { reduce_blocks<T>(in, std::plus<>()); });
    case Reduce::min:
      return reduce_blocks<T>(in, [](auto a, auto b) { return b < a || std::isnan(b) ? b : a; });
    case Reduce::max:
      return reduce_blocks<T>(in, [](auto a, auto b) { return b > a || std::isnan(b) ? b : a; });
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

void reduce(at::ScalarType dtype, Reduce op, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t bytes, float* culprits) {
  kernel_for(dtype)(op, {sources, targets, bytes, culprits});
}

}  // namespace lockstep::detail
