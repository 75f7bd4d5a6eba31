// Without Highway, the kernels take one channel at a time.
#include <algorithm>
#include <cmath>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/ops/kernels/problems.h>

namespace lockstep::models::kernels {
namespace {

#include <lockstep/ops/kernels/cpu/all.inl>

struct OneLane {
  using V = float;
  static constexpr int kWidth = 1;

  static V splat(float value) { return value; }
  static V fma(V x, V y, V z) { return (x * y) + z; }
  static V divide(V x, V y) { return x / y; }
  static V abs(V x) { return std::abs(x); }
  static V max(V x, V y) { return std::max(x, y); }
  static V if_negative(V x, V then, V otherwise) { return x < 0 ? then : otherwise; }
  static V first(int count, V x) { return count > 0 ? x : 0; }
  static float sum(V x) { return x; }
  static V exp(V x) { return std::exp(x); }
  static V exp_of_product(V x, V y) { return std::exp(x * y); }
  static void prefetch(const Array& /*array*/, int64_t /*at*/) {}

  template <class T = void>
  static V load(const Array& array, int64_t at, int count) {
    V x = 0;
    if (count > 0) with_element(array, at, [&](const auto& element) { x = element; });
    return x;
  }

  template <class T = void>
  static void store(const Array& array, int64_t at, int count, V x) {
    if (count > 0) with_element(array, at, [&](auto& element) { element = x; });
  }

  static V gather(const float* source, int /*stride*/, int /*count*/) { return *source; }
  static void scatter(float* target, int /*stride*/, int /*count*/, V x) { *target = x; }

  static void add_sums(V (&terms)[kSegment], float* target, const int (&places)[kSegment],
                       int stride, int length, bool starts) {
    for (int s = 0; s < length; ++s)
      target[places[s] * stride] = terms[s] + (starts ? 0 : target[places[s] * stride]);
  }

 private:
  template <class Use>
  static void with_element(const Array& array, int64_t at, const Use& use) {
    if (array.type == Type::fp32) return use(floats(array)[at]);
    array.type == Type::bf16 ? use(static_cast<c10::BFloat16*>(array.data)[at])
                             : use(static_cast<c10::Half*>(array.data)[at]);
  }
};

}  // namespace

void run_on_cpu(const AnyProblem& problem, int64_t task) {
  std::visit([task](const auto& each) { run_task<OneLane>(each, task); }, problem);
}

}  // namespace lockstep::models::kernels
