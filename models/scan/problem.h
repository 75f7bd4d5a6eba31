#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define LOCKSTEP_KERNEL __host__ __device__ __forceinline__
#define LOCKSTEP_UNROLL _Pragma("unroll")
#else
#define LOCKSTEP_KERNEL inline
#define LOCKSTEP_UNROLL
#endif

namespace lockstep::models::scan {

/// The state is saved once in so many steps, and backward recomputes those in between.
inline constexpr int kSegment = 16;
inline constexpr int kRoutes = 4;

enum class Pass { forward, backward };

/// The arrays of a fused scan, all contiguous. `T` is the dtype of the large inputs.
template <class T>
struct Problem {
  int batch;
  int height;
  int width;
  int channels;  // E
  int states;    // N

  const T* u;         // [batch, L, E]
  const T* delta;     // [4, batch, L, E]
  const float* A;     // [4, N, E]
  const float* B;     // [4, batch, L, N]
  const float* C;     // [4, batch, L, N]
  const float* D;     // [4, E]
  const float* bias;  // [4, E]
  float* saved;       // [4, batch, segments - 1, N, E]: the state after each segment but the last

  // Every output but `d_delta` is added to, and so starts at zero.
  float* y;  // [batch, L, E]

  const float* d_y;  // [batch, L, E]
  float* d_u;        // [batch, L, E]
  T* d_delta;        // [4, batch, L, E]
  float* d_A;        // [4, batch, N, E]
  float* d_B;        // [4, batch, L, N]
  float* d_C;        // [4, batch, L, N]
  float* d_D;        // [4, batch, E]
  float* d_bias;     // [4, batch, E]
  float* carry;      // [4, batch, N, E]: the state's gradient, between segments

  LOCKSTEP_KERNEL int pixels() const { return height * width; }
  LOCKSTEP_KERNEL int segments() const { return (pixels() + kSegment - 1) / kSegment; }
};

/// Scans all four routes of the channels from `first` up to `last` of one sample.
void run_on_cpu(Pass pass, const Problem<float>& problem, int sample, int first, int last);

/// Scans everything, on the current stream of the current GPU.
template <class T>
void run_on_gpu(Pass pass, const Problem<T>& problem);

}  // namespace lockstep::models::scan
