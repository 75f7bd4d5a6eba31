#pragma once

#include <lockstep/ops/kernels/gpu/scan_thread.cuh>

namespace lockstep::models::kernels {

// A summary is the state at the chunk's end, from a state of zero.
template <class T, class Shape, bool kSummarizes>
LOCKSTEP_KERNEL void walk_forward(const Scan& p) {
  using Lanes = ThreadLanes<Shape::kChannels>;
  using V = typename Lanes::V;
  constexpr int kSteps = Shape::kSteps;
  const auto& a = p.arrays;
  ScanThread<Shape> own(p);
  const ScanTask& at = own.at;
  const V bias = own.parameter(a.bias);
  const V skip = kSummarizes ? V{} : own.parameter(a.D);
  __shared__ Workspace<Shape> shared;
  SharedSegment<Shape>& segment = shared.segment;
  CoefficientTable<Shape> table(p, at, shared.table);
  LOCKSTEP_KEEP_LOOP
  for (int n = 0; n < Shape::states(p); ++n) {
    shared.rates.set(n, own.rate(n));
    const bool is_carried = !kSummarizes && own.is_on && at.first_segment > 0;
    shared.states.set(n, own.saved_after(at.first_segment - 1).load(n, is_carried).wide());
  }

  V total_size{};
  LOCKSTEP_KEEP_LOOP
  for (int index = at.first_segment; index <= at.last_segment; ++index) {
    segment.go_to(own.route, index);
    Pixels<kSteps> pixels = own.read(segment);
    Stored<T, Shape::kChannels> delta[kSteps], u[kSteps];
    LOCKSTEP_EACH(s, kSteps) {
      delta[s] = own.template in<T>(a.delta, at.delta).load(pixels.at[s], s < pixels.length);
      u[s] = own.template in<T>(a.u, at.map).load(pixels.at[s], s < pixels.length);
    }
    table.fetch(segment);
    start_loads();
    table.share();

    V d[kSteps], input[kSteps], y[kSteps];
    LOCKSTEP_EACH(s, kSteps) {
      d[s] = step_size<Lanes>(p, delta[s].wide() + bias).value;
      input[s] = d[s] * u[s].wide();
      y[s] = skip * u[s].wide();
      total_size = total_size + d[s];
    }
    LOCKSTEP_KEEP_LOOP
    for (int n = 0; n < Shape::states(p); ++n) {
      ScanState<Lanes> state{shared.rates.get(n), shared.states.get(n)};
      LOCKSTEP_EACH(s, kSteps) {
        state.step(d[s], input[s], table.get(kB, n, s));
        if (!kSummarizes) y[s] = state.added_to(y[s], table.get(kC, n, s));
      }
      shared.states.set(n, state.h);
      // The state after a chunk has come from the carry.
      own.saved_after(index).store(n, state.h,
                                   !kSummarizes && own.is_on && index < at.last_segment);
    }
    pixels = own.read(segment);
    LOCKSTEP_EACH(s, kSteps) {
      kSummarizes ? own.clear(a.y, pixels.at[s], s < pixels.length)
                  : own.in(a.y, at.map).add(pixels.at[s], y[s]);
    }
  }
  if (kSummarizes) own.write_summary(shared.states, total_size);
}

template <class T, class Shape>
LOCKSTEP_GLOBAL(kWarp)
scan_summary(const __grid_constant__ Scan p) {
  walk_forward<T, Shape, true>(p);
}

template <class T, class Shape>
LOCKSTEP_GLOBAL(kWarp)
scan(const __grid_constant__ Scan p) {
  walk_forward<T, Shape, false>(p);
}

}  // namespace lockstep::models::kernels
