#pragma once

namespace lockstep::detail {

#ifdef __x86_64__
template <class Work>
[[gnu::flatten, gnu::target("avx2,prfchw")]] void with_avx2(const Work& work) {
  work();
}
#endif

/// Runs plain loops as compiled for AVX2, if the processor has that. There are no fused
/// multiply-adds, so the results are the same either way.
template <class Work>
void with_wide_vectors(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  work();
}

}  // namespace lockstep::detail
