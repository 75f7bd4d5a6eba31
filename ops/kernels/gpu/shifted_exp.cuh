#pragma once

// A block goes along one row, a tile at a time.
#include <lockstep/ops/kernels/gpu/row_threads.cuh>

namespace lockstep::models::kernels {

inline constexpr int kExpBlock = 256;

template <class T>
LOCKSTEP_GLOBAL(kExpBlock)
shifted_exp(const __grid_constant__ ShiftedExp p) {
  using Lanes = ThreadLanes<kPack>;
  constexpr int kTile = 4;
  const auto& a = p.arrays;
  const auto row = static_cast<int>(blockIdx.x);
  const Span<float, 1> scales(a.scale, 0);
  const float shift = Span<float, 1>(a.shift, 0).load(row).wide().values[0];
  const float scale = scales.exists() ? scales.load(row).wide().values[0] : 1;
  const int64_t first = int64_t{row} * p.channels;
  Lanes::V sum{};
  LOCKSTEP_KEEP_LOOP
  for (int done = 0; done < p.channels; done += kTile * kExpBlock * kPack) {
    const auto column = [&](int i) { return done + RowThreads::channel(i); };
    Stored<float, kPack> logits[kTile];
    LOCKSTEP_EACH(i, kTile)
      logits[i] = Span<float>(a.logits, first).load(column(i), column(i) < p.channels);
    start_loads();
    LOCKSTEP_EACH(i, kTile) {
      const bool is_real = column(i) < p.channels;
      const Lanes::V value =
          Lanes::exp(logits[i].wide() - Lanes::splat(is_real ? shift : INFINITY));
      sum = sum + value;
      Span<T>(a.values, first).store(column(i), value * Lanes::splat(scale), is_real);
    }
  }
  Span<float, 1>(a.sums, 0).store(row, RowThreads().sum<1>({Lanes::sum(sum)}), threadIdx.x == 0);
}

inline Launch<ShiftedExp> launch_for(const ShiftedExp& p) {
  return {with_type(p.arrays.values.type, [](auto t) { return &shifted_exp<decltype(t)>; }),
          dim3(static_cast<unsigned>(p.rows)), dim3(kExpBlock)};
}

}  // namespace lockstep::models::kernels
