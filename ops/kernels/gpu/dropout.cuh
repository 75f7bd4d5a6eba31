#pragma once

#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

inline constexpr int kDropoutTile = 4;

LOCKSTEP_KERNEL uint64_t seed_in(Stored<float, 2> halves) {
  return (uint64_t{halves.words[1]} << 32) | halves.words[0];
}

// A block takes one stretch of the elements, which may span several rows.
template <class T>
LOCKSTEP_GLOBAL(kBlock)
dropout(const __grid_constant__ Dropout p) {
  const auto& a = p.arrays;
  const unsigned packs_in_row = p.channels / kPack;
  const auto pack = [&](int i) {
    return (((blockIdx.x * kDropoutTile) + i) * kBlock) + threadIdx.x;
  };
  const auto is_real = [&](int i) { return pack(i) < p.rows * packs_in_row; };
  Stored<T, kPack> x[kDropoutTile];
  Stored<float, 2> seeds[kDropoutTile];
  LOCKSTEP_EACH(i, kDropoutTile) {
    x[i] = Span<T>(a.x, int64_t{pack(i)} * kPack).load(0, is_real(i));
    seeds[i] = Span<float, 2>(a.seeds, int64_t{pack(i) / packs_in_row} * 2).load(0, is_real(i));
  }
  start_loads();
  LOCKSTEP_EACH(i, kDropoutTile) {
    const RowMask mask(p, seed_in(seeds[i]));
    Pack<kPack> y = x[i].wide();
    LOCKSTEP_EACH(j, kPack) y.values[j] *= mask((pack(i) % packs_in_row * kPack) + j);
    Span<T>(a.y, int64_t{pack(i)} * kPack).store(0, y, is_real(i));
  }
}

// The masks that are written out are small, so a thread takes one element.
template <class T>
LOCKSTEP_GLOBAL(kBlock)
dropout_mask(const __grid_constant__ Dropout p) {
  const int64_t at = (int64_t{blockIdx.x} * kBlock) + threadIdx.x;
  if (at >= p.rows * p.channels) return;
  const RowMask mask(p, seed_in(Span<float, 2>(p.arrays.seeds, at / p.channels * 2).load(0)));
  Span<T, 1>(p.arrays.y, at).store(0, {mask(static_cast<uint32_t>(at % p.channels))});
}

inline Launch<Dropout> launch_for(const Dropout& p) {
  if (p.arrays.x.data == nullptr) return in_blocks(&dropout_mask<float>, p.rows * p.channels);
  return in_blocks(with_type(p.arrays.x.type, [](auto t) { return &dropout<decltype(t)>; }),
                   divide_up(p.rows * p.channels, kDropoutTile * kPack));
}

}  // namespace lockstep::models::kernels
