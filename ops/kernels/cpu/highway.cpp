// Highway includes this file once for each instruction set, and picks one when the program runs.
// Vectors without a fixed size cannot stand in the arrays that the kernels keep.
#define HWY_DISABLED_TARGETS                                                          \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_SSE4 | \
   HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lockstep/ops/kernels/cpu/highway.cpp"

#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

#include <lockstep/ops/kernels/problems.h>

// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace lockstep::models::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include <lockstep/ops/kernels/cpu/all.inl>

constexpr hn::CappedTag<float, kSegment> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;

struct VectorLanes {
  using V = hn::Vec<decltype(kFloats)>;
  static constexpr int kWidth = hn::MaxLanes(kFloats);

  static HWY_INLINE V splat(float value) { return hn::Set(kFloats, value); }
  static HWY_INLINE V fma(V x, V y, V z) { return hn::MulAdd(x, y, z); }
  static HWY_INLINE V divide(V x, V y) { return x / y; }
  static HWY_INLINE V abs(V x) { return hn::Abs(x); }
  static HWY_INLINE V max(V x, V y) { return hn::Max(x, y); }
  static HWY_INLINE V if_negative(V x, V then, V otherwise) {
    return hn::IfNegativeThenElse(x, then, otherwise);
  }
  static HWY_INLINE V first(int count, V x) {
    return count >= kWidth ? x : hn::IfThenElseZero(hn::FirstN(kFloats, count), x);
  }
  static HWY_INLINE float sum(V x) { return hn::ReduceSum(kFloats, x); }

  // 2ⁿ · exp(rest), to 2e-7. Unlike Highway's it gives zero, and no subnormal number, for a very
  // negative x. That saves work here, and those numbers are slow in every product that they meet.
  static HWY_INLINE V exp(V x) {
    const V rounder = splat(12582912.0F + 127);  // 1.5 · 2²³, and the exponent's bias
    const V bounded = hn::IfThenElse(x > splat(88), splat(88), x);
    const V shifted = fma(bounded, splat(1.44269504F), rounder);
    const V n = shifted - rounder;
    const V rest = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), bounded));
    V series = splat(1.0F / 720);
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
      series = fma(series, rest, splat(term));
    const V power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, shifted)));
    return hn::IfThenZeroElse(x < splat(-80), series * power);
  }
  static HWY_INLINE V exp_of_product(V x, V y) { return exp(x * y); }

  // The kernels jump from pixel to pixel, which a processor's own prefetcher does not follow. The
  // place may lie beyond the array.
  static HWY_INLINE void prefetch(const Array& array, int64_t at) {
    const auto place =
        std::bit_cast<intptr_t>(array.data) + (at * (array.type == Type::fp32 ? 4 : 2));
    __builtin_prefetch(std::bit_cast<const void*>(place), 0, 2);
  }

  template <class T = void>
  static HWY_INLINE V load(const Array& array, int64_t at, int count) {
    if (HWY_UNLIKELY(count < kWidth)) return hn::LoadU(kFloats, load_some(array, at, count).data());
    if (std::is_same_v<T, float> || array.type == Type::fp32)
      return hn::LoadU(kFloats, floats(array) + at);
    return array.type == Type::bf16 ? widen<hwy::bfloat16_t>(array, at, kWidth)
                                    : widen<hwy::float16_t>(array, at, kWidth);
  }

  template <class T = void>
  static HWY_INLINE void store(const Array& array, int64_t at, int count, V x) {
    if (HWY_UNLIKELY(count < kWidth)) return store_some(array, at, count, x);
    if (std::is_same_v<T, float> || array.type == Type::fp32)
      return hn::StoreU(x, kFloats, floats(array) + at);
    array.type == Type::bf16 ? narrow<hwy::bfloat16_t>(array, at, kWidth, x)
                             : narrow<hwy::float16_t>(array, at, kWidth, x);
  }

  static HWY_INLINE V gather(const float* source, int stride, int count) {
    float values[kWidth] = {};
    for (int lane = 0; lane < kWidth && lane < count; ++lane) values[lane] = source[lane * stride];
    return hn::LoadU(kFloats, values);
  }

  static HWY_INLINE void scatter(float* target, int stride, int count, V x) {
    float values[kWidth];
    hn::StoreU(x, kFloats, values);
    for (int lane = 0; lane < kWidth && lane < count; ++lane) target[lane * stride] = values[lane];
  }

  // Adding neighbouring lanes of two vectors at a time leaves the sums side by side.
  static HWY_INLINE void add_sums(V (&terms)[kSegment], float* target,
                                  const int (&places)[kSegment], int stride, int length,
                                  bool starts) {
    for (int left = kSegment / 2; left * kWidth >= kSegment; left /= 2) {
      for (int s = 0; s < left; ++s) {
        const V low = terms[2 * s];
        const V high = terms[(2 * s) + 1];
        terms[s] = hn::ConcatEven(kFloats, high, low) + hn::ConcatOdd(kFloats, high, low);
      }
    }
    float sums[kSegment];
    for (int s = 0; s < kSegment; s += kWidth) hn::StoreU(terms[s / kWidth], kFloats, sums + s);
    for (int s = 0; s < length; ++s)
      target[places[s] * stride] = sums[s] + (starts ? 0 : target[places[s] * stride]);
  }

 private:
  template <class T>
  static HWY_INLINE V widen(const Array& array, int64_t at, int count) {
    constexpr hn::Rebind<T, decltype(kFloats)> kStored;
    return hn::PromoteTo(kFloats,
                         hn::LoadN(kStored, static_cast<const T*>(array.data) + at, count));
  }

  template <class T>
  static HWY_INLINE void narrow(const Array& array, int64_t at, int count, V x) {
    constexpr hn::Rebind<T, decltype(kFloats)> kStored;
    hn::StoreN(hn::DemoteTo(kStored, x), kStored, static_cast<T*>(array.data) + at, count);
  }

  // The ends of rows are kept out of line, so that the loops stay small. Taking the array by value
  // and returning plain floats lets those loops keep their values in registers.
  static HWY_NOINLINE std::array<float, kWidth> load_some(Array array, int64_t at, int count) {
    std::array<float, kWidth> values{};
    if (count <= 0) return values;
    const V some = array.type == Type::fp32   ? hn::LoadN(kFloats, floats(array) + at, count)
                   : array.type == Type::bf16 ? widen<hwy::bfloat16_t>(array, at, count)
                                              : widen<hwy::float16_t>(array, at, count);
    hn::StoreU(some, kFloats, values.data());
    return values;
  }

  static HWY_NOINLINE void store_some(Array array, int64_t at, int count, V x) {
    if (count <= 0) return;
    if (array.type == Type::fp32) return hn::StoreN(x, kFloats, floats(array) + at, count);
    array.type == Type::bf16 ? narrow<hwy::bfloat16_t>(array, at, count, x)
                             : narrow<hwy::float16_t>(array, at, count, x);
  }
};

// A copy of the problem lets the compiler see that no store changes it.
template <class P>
HWY_NOINLINE void run_one(const P& problem, int64_t task) {
  const P copy = problem;
  run_task<VectorLanes>(copy, task);
}

template <class... Problems>
void run_held(const std::variant<Problems...>& problem, int64_t task) {
  ((std::holds_alternative<Problems>(problem) ? run_one(std::get<Problems>(problem), task)
                                              : void()),
   ...);
}

void run(const AnyProblem& problem, int64_t task) { run_held(problem, task); }

}  // namespace
}  // namespace lockstep::models::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::models::kernels {

HWY_EXPORT(run);

void run_on_cpu(const AnyProblem& problem, int64_t task) {
  HWY_DYNAMIC_DISPATCH(run)(problem, task);
}

}  // namespace lockstep::models::kernels
#endif
