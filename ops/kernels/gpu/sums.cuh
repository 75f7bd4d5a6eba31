#pragma once

// The threads along y share the rows of a column, and then add up their sums in halves. LibTorch's
// own sum takes 13 µs on average for these narrow arrays, on an H200.
#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

inline constexpr int kSumsBlock = 512;
inline constexpr int kSumsTile = 8;

static LOCKSTEP_GLOBAL(kSumsBlock) column_sums(const __grid_constant__ ColumnSums p) {
  const int64_t column = ((int64_t{blockIdx.x} * blockDim.x) + threadIdx.x) * kPack;
  const int rows = column < p.columns ? p.rows : 0;
  const auto step = static_cast<int>(blockDim.y);
  Pack<kPack> sum{};
  LOCKSTEP_KEEP_LOOP
  for (auto first = static_cast<int>(threadIdx.y); first < rows; first += kSumsTile * step) {
    Stored<float, kPack> parts[kSumsTile];
    LOCKSTEP_EACH(i, kSumsTile) {
      const int row = first + (i * step);
      parts[i] = Span<float>(p.arrays.parts, (row * p.columns) + column).load(0, row < rows);
    }
    start_loads();
    LOCKSTEP_UNROLL
    for (const Stored<float, kPack>& part : parts) sum = sum + part.wide();
  }

  __shared__ Shared<kSumsBlock * kPack> sums;
  const auto place = [](unsigned y) { return ((y * blockDim.x) + threadIdx.x) * kPack; };
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) sums.store(place(threadIdx.y), sum);
    __syncthreads();
    if (threadIdx.y < half) sum = sum + sums.load<kPack>(place(threadIdx.y + half));
  }
  Span<float>(p.arrays.sums, column).store(0, sum, threadIdx.y == 0 && column < p.columns);
}

// Two threads side by side read a whole sector of 32 bytes.
inline Launch<ColumnSums> launch_for(const ColumnSums& p) {
  unsigned down = 1;
  while (static_cast<int>(down) * kSumsTile < p.rows && down < kSumsBlock / 2) down *= 2;
  const unsigned across = kSumsBlock / down;
  return {column_sums, dim3(static_cast<unsigned>(divide_up(p.columns / kPack, across))),
          dim3(across, down)};
}

}  // namespace lockstep::models::kernels
