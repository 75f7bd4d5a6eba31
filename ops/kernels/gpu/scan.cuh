#pragma once

// The carry between a scan's chunks, and the launch of each of its stages.
#include <lockstep/ops/kernels/gpu/scan_backward.cuh>
#include <lockstep/ops/kernels/gpu/scan_forward.cuh>

namespace lockstep::models::kernels {

// A thread takes one state of its channels through all chunks. Forward leaves the state after each
// chunk in `saved`. Backward replaces each summary with the gradient of the state after its chunk.
template <bool kIsBackward>
LOCKSTEP_KERNEL void walk_chunks(const Scan& p) {
  constexpr int kAtOnce = 8;
  using Lanes = ThreadLanes<kPack>;
  const int n = static_cast<int>(blockIdx.z);
  const ScanThread<OneState> own(p);
  const int summary = p.states + 1;
  const auto saved = own.in(p.arrays.saved, own.at.saved);
  ScanState<Lanes> state{own.rate(n), {}};
  LOCKSTEP_KEEP_LOOP
  for (int done = 0; done < p.chunks; done += kAtOnce) {
    const auto chunk = [&](int i) { return kIsBackward ? p.chunks - 1 - done - i : done + i; };
    const int left = own.is_on ? p.chunks - done : 0;
    Lanes::V end[kAtOnce], total_size[kAtOnce];
    LOCKSTEP_EACH(i, kAtOnce) {
      end[i] = own.ends().load((chunk(i) * summary) + n, i < left).wide();
      total_size[i] = own.ends().load((chunk(i) * summary) + p.states, i < left).wide();
    }
    start_loads();
    LOCKSTEP_EACH(i, kAtOnce) {
      own.ends().store((chunk(i) * summary) + n, state.h, kIsBackward && i < left);
      state.step(total_size[i], end[i], 1);
      saved.store(((((chunk(i) + 1) * p.segments_per_chunk) - 1) * p.states) + n, state.h,
                  !kIsBackward && i + 1 < left);
    }
  }
}

static LOCKSTEP_GLOBAL(kWarp) scan_carry(const __grid_constant__ Scan p) { walk_chunks<false>(p); }

static LOCKSTEP_GLOBAL(kWarp) scan_carry_backward(const __grid_constant__ Scan p) {
  walk_chunks<true>(p);
}

template <class T, class Shape, class BackwardShape>
Launch<Scan> launch_scan(const Scan& p) {
  const auto grid = [&](int tasks_per_warp, int chunks, int states = 1) {
    return dim3(static_cast<unsigned>(divide_up(p.tasks, tasks_per_warp)), chunks, states);
  };
  switch (p.stage) {
    case Stage::summarize:
      return {scan_summary<T, Shape>, grid(Shape::kChannels, p.chunks), kWarp};
    case Stage::carry:
      return {scan_carry, grid(kPack, 1, p.states), kWarp};
    case Stage::forward:
      return {scan<T, Shape>, grid(Shape::kChannels, p.chunks), kWarp};
    case Stage::summarize_backward:
      return {scan_summary_backward<T, Shape>, grid(Shape::kChannels, p.chunks), kWarp};
    case Stage::carry_backward:
      return {scan_carry_backward, grid(kPack, 1, p.states), kWarp};
    case Stage::backward:
      break;
  }
  return {scan_backward<T, BackwardShape>, grid(BackwardShape::kChannels, p.chunks), kWarp};
}

inline Launch<Scan> launch_for(const Scan& p) {
  return with_type(p.arrays.delta.type, [&](auto t) {
    using T = decltype(t);
    return p.states == 1 ? launch_scan<T, OneState, OneStateBackward>(p)
                         : launch_scan<T, ManyStates, ManyStates>(p);
  });
}

}  // namespace lockstep::models::kernels
