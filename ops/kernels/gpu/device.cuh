#pragma once

// The instructions that only nvcc can compile. The simulator has its own version of each of these
// names, and there the two checks find faults.
#include <cstddef>
#include <cstdint>

namespace lockstep::models::kernels {

// CUDA's functions add branches or scaling for subnormal numbers, which these two take for zero.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// base + index · bytes in one instruction, which it is only if the compiler cannot look into
/// `base`.
__device__ __forceinline__ void* address_of(void* base, int index, int bytes) {
  asm("" : "+l"(base));
  return static_cast<char*>(base) + (int64_t{index} * bytes);
}

/// Keeps the compiler from holding what it has derived from `x` in registers.
__device__ __forceinline__ int forget(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// The instruction runs only if the operand with the number `condition` is not zero. An `if`
// in C++ often becomes a branch, and ends up with a wait of its own.
#define LOCKSTEP_IF(condition, instruction) \
  "{ .reg .pred on; setp.ne.s32 on, %" #condition ", 0; @on " instruction "; }"

template <int kBytes, int kWords>
__device__ __forceinline__ void load_global(const void* at, uint32_t (&x)[kWords], int is_on) {
  if constexpr (kBytes == 16) {
    asm volatile(LOCKSTEP_IF(5, "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
                 : "l"(at), "r"(is_on));
  } else if constexpr (kBytes == 8) {
    asm volatile(LOCKSTEP_IF(3, "ld.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(x[0]), "+r"(x[1])
                 : "l"(at), "r"(is_on));
  } else {
    asm volatile(LOCKSTEP_IF(2, "ld.global.u%3 %0, [%1]")
                 : "+r"(x[0])
                 : "l"(at), "r"(is_on), "n"(8 * kBytes));
  }
}

template <int kBytes, int kWords>
__device__ __forceinline__ void store_global(void* at, const uint32_t (&x)[kWords], int is_on) {
  if constexpr (kBytes == 16) {
    asm volatile(LOCKSTEP_IF(5, "st.global.v4.b32 [%0], {%1, %2, %3, %4}")::"l"(at), "r"(x[0]),
                 "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(is_on));
  } else if constexpr (kBytes == 8) {
    asm volatile(LOCKSTEP_IF(3, "st.global.v2.b32 [%0], {%1, %2}")::"l"(at), "r"(x[0]), "r"(x[1]),
                 "r"(is_on));
  } else {
    asm volatile(LOCKSTEP_IF(2, "st.global.u%3 [%0], %1")::"l"(at), "r"(x[0]), "r"(is_on),
                 "n"(8 * kBytes));
  }
}

#undef LOCKSTEP_IF

/// From sm_90 on, this is one instruction for up to four aligned values.
template <int kSize>
__device__ __forceinline__ void add_atomically(float* at, const float (&x)[kSize]) {
  __builtin_assume(__isGlobal(at));
#if __CUDA_ARCH__ >= 900
  if constexpr (kSize == 4) {
    atomicAdd(reinterpret_cast<float4*>(at), make_float4(x[0], x[1], x[2], x[3]));
  } else if constexpr (kSize == 2) {
    atomicAdd(reinterpret_cast<float2*>(at), make_float2(x[0], x[1]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kSize; ++i) atomicAdd(at + i, x[i]);
  }
}

/// Ends a batch of loads. The assembler moves no conditional load across a branch, even this one
/// that is never taken, since no block is deeper than 1. Otherwise it would move them down to their
/// uses to save registers, and wait for each.
__device__ __forceinline__ void start_loads() {
  asm volatile(
      "{ .reg .pred never; .reg .b32 depth; mov.b32 depth, %ntid.z; setp.eq.u32 never, depth, 2; "
      "@never trap; }");
}

__device__ __forceinline__ void check_global_access(const void* /*array*/, size_t /*array_bytes*/,
                                                    const void* /*address*/, size_t /*bytes*/) {}

template <int kWords>
struct SharedMemoryCheck {
  __device__ __forceinline__ void check_access(int /*first*/, int /*words*/, bool /*writes*/) {}
};

}  // namespace lockstep::models::kernels
