// Highway includes this file once for each instruction set, and picks one when the program runs.
// Vectors without a fixed size cannot stand in the arrays that the scan keeps.
#define HWY_DISABLED_TARGETS                                                             \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_AVX3_DL | \
   HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lockstep/models/scan/highway.cpp"

#include <algorithm>

#include <lockstep/models/scan/problem.h>

// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace lockstep::models::scan::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include <lockstep/models/scan/steps.inl>

constexpr hn::ScalableTag<float> kFloats;
constexpr int kWidth = hn::MaxLanes(kFloats);

/// A vector of channels. Unless it is `kFull`, only the first `count` exist, and the rest are zero.
template <bool kFull>
struct VectorLanes {
  using V = hn::Vec<decltype(kFloats)>;
  struct Softplus {
    V value;
    V slope;
  };

  size_t count;

  static HWY_INLINE V splat(float value) { return hn::Set(kFloats, value); }
  static HWY_INLINE V exp(V x) { return hn::Exp(kFloats, x); }
  static HWY_INLINE Softplus softplus(V x) {
    const V small = exp(hn::Neg(hn::Abs(x)));
    const V one = splat(1);
    return {hn::ZeroIfNegative(x) + hn::Log1p(kFloats, small),
            hn::IfNegativeThenElse(x, small, one) / (one + small)};
  }

  HWY_INLINE V load(const float* source) const {
    return kFull ? hn::LoadU(kFloats, source) : hn::LoadN(kFloats, source, count);
  }
  HWY_INLINE void store(float* target, V value) const {
    kFull ? hn::StoreU(value, kFloats, target) : hn::StoreN(value, kFloats, target, count);
  }
  HWY_INLINE void add_to(float* target, V value) const { store(target, load(target) + value); }
  static HWY_INLINE void add_sum_to(float* target, V value) {
    *target += hn::ReduceSum(kFloats, value);
  }
};

template <Pass kPass>
void scan_channels(const Problem<float>& problem, int sample, int first, int last) {
  for (int channel = first; channel < last; channel += kWidth) {
    const auto count = static_cast<size_t>(std::min(kWidth, last - channel));
    for (int route = 0; route < kRoutes; ++route) {
      count == kWidth
          ? scan_route<kPass>(VectorLanes<true>{count}, problem, route, sample, channel)
          : scan_route<kPass>(VectorLanes<false>{count}, problem, route, sample, channel);
    }
  }
}

void run(Pass pass, const Problem<float>& problem, int sample, int first, int last) {
  pass == Pass::forward ? scan_channels<Pass::forward>(problem, sample, first, last)
                        : scan_channels<Pass::backward>(problem, sample, first, last);
}

}  // namespace
}  // namespace lockstep::models::scan::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::models::scan {

HWY_EXPORT(run);

void run_on_cpu(Pass pass, const Problem<float>& problem, int sample, int first, int last) {
  HWY_DYNAMIC_DISPATCH(run)(pass, problem, sample, first, last);
}

}  // namespace lockstep::models::scan
#endif
