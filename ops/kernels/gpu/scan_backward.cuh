#pragma once

#include <lockstep/ops/kernels/gpu/scan_thread.cuh>

namespace lockstep::models::kernels {

// The gradient of the state before the chunk, from a gradient of zero after it.
template <class T, class Shape>
LOCKSTEP_GLOBAL(kWarp)
scan_summary_backward(const __grid_constant__ Scan p) {
  using Lanes = ThreadLanes<Shape::kChannels>;
  using V = typename Lanes::V;
  constexpr int kSteps = Shape::kSteps;
  const auto& a = p.arrays;
  ScanThread<Shape> own(p);
  const ScanTask& at = own.at;
  const V bias = own.parameter(a.bias);
  __shared__ Workspace<Shape> shared;
  SharedSegment<Shape>& segment = shared.segment;
  CoefficientTable<Shape> table(p, at, shared.table);
  LOCKSTEP_KEEP_LOOP
  for (int n = 0; n < Shape::states(p); ++n) {
    shared.rates.set(n, own.rate(n));
    shared.states.set(n, {});
  }

  V total_size{};
  LOCKSTEP_KEEP_LOOP
  for (int index = at.last_segment; index >= at.first_segment; --index) {
    segment.go_to(own.route, index);
    Pixels<kSteps> pixels = own.read(segment);
    Stored<T, Shape::kChannels> delta[kSteps];
    V d[kSteps], d_y[kSteps];
    LOCKSTEP_EACH(s, kSteps) {
      const int pixel = pixels.at[s];
      delta[s] = own.template in<T>(a.delta, at.delta).load(pixel, s < pixels.length);
      d_y[s] = own.in(a.d_y, at.map).load(pixel, s < pixels.length).wide();
    }
    table.fetch(segment);
    start_loads();
    table.share();

    LOCKSTEP_EACH(s, kSteps) {
      own.clear(a.d_u, pixels.at[s], s < pixels.length);
      d[s] = step_size<Lanes>(p, delta[s].wide() + bias).value;
      total_size = total_size + d[s];
    }
    LOCKSTEP_KEEP_LOOP
    for (int n = 0; n < Shape::states(p); ++n) {
      const ScanState<Lanes> state{shared.rates.get(n), {}};
      StateGradient<Lanes> gradient{shared.states.get(n), {}};
      LOCKSTEP_EACH_BACK(s, kSteps) {
        gradient.enter(d_y[s], table.get(kC, n, s));
        gradient.leave(state.decay(d[s]));
      }
      shared.states.set(n, gradient.d_h);
    }
  }
  own.write_summary(shared.states, total_size);
}

// For each state, it goes forward over a segment from the state that was saved, and then back.
template <class T, class Shape>
LOCKSTEP_GLOBAL(kWarp)
scan_backward(const __grid_constant__ Scan p) {
  using Lanes = ThreadLanes<Shape::kChannels>;
  using V = typename Lanes::V;
  constexpr int kSteps = Shape::kSteps;
  const auto& a = p.arrays;
  ScanThread<Shape> own(p);
  const ScanTask& at = own.at;
  __shared__ BackwardWorkspace<Shape> shared;
  SharedSegment<Shape>& segment = shared.segment;
  CoefficientTable<Shape> table(p, at, shared.table);
  LOCKSTEP_KEEP_LOOP
  for (int n = 0; n < Shape::states(p); ++n) {
    shared.rates.set(n, own.rate(n));
    shared.states.set(n, own.ends().load(n, own.is_on && p.chunks > 1).wide());
    shared.d_rates.set(n, {});
  }

  shared.bias.set(0, own.parameter(a.bias));
  shared.skip.set(0, own.parameter(a.D));
  shared.d_bias.set(0, {});
  shared.d_skip.set(0, {});

  LOCKSTEP_KEEP_LOOP
  for (int index = at.last_segment; index >= at.first_segment; --index) {
    segment.go_to(own.route, index);
    Pixels<kSteps> pixels = own.read(segment);
    Stored<T, Shape::kChannels> delta[kSteps], stored_u[kSteps];
    V d[kSteps], input[kSteps], d_y[kSteps];
    LOCKSTEP_EACH(s, kSteps) {
      const int pixel = pixels.at[s];
      delta[s] = own.template in<T>(a.delta, at.delta).load(pixel, s < pixels.length);
      stored_u[s] = own.template in<T>(a.u, at.map).load(pixel, s < pixels.length);
      d_y[s] = own.in(a.d_y, at.map).load(pixel, s < pixels.length).wide();
    }
    V before[Shape::kMostStates];
    const int saved = index > 0 ? Shape::states(p) : 0;
    LOCKSTEP_EACH(n, Shape::kMostStates)
      before[n] = own.saved_after(index - 1).load(n, n < saved).wide();
    table.fetch(segment);
    start_loads();
    table.share();

    LOCKSTEP_EACH(n, Shape::kMostStates) shared.before.set(n, before[n]);
    StepGradient<Lanes> steps[kSteps] = {};
    const V bias = shared.bias.get(0);
    LOCKSTEP_EACH(s, kSteps) {
      const WithSlope<Lanes> size = step_size<Lanes>(p, delta[s].wide() + bias);
      d[s] = size.value;
      shared.slopes.set(s, size.slope);
      shared.u.set(s, stored_u[s].wide());
      input[s] = d[s] * stored_u[s].wide();
    }
    LOCKSTEP_KEEP_LOOP
    for (int n = 0; n < Shape::states(p); ++n) {
      ScanState<Lanes> state{shared.rates.get(n), shared.before.get(n)};
      V kept[kSteps];
      LOCKSTEP_EACH(s, kSteps) {
        kept[s] = state.step_and_keep(state.decay(d[s]), input[s], table.get(kB, n, s));
        table.put_term(shared.terms, kC, s, d_y[s] * state.h);
      }
      // There are no registers left for the decays. The barrier makes the compiler compute them
      // again, from a rate that it has to read again.
      __syncwarp();
      state.rate = shared.rates.get(n);
      StateGradient<Lanes> gradient{shared.states.get(n), shared.d_rates.get(n)};
      LOCKSTEP_EACH_BACK(s, kSteps) {
        gradient.enter(d_y[s], table.get(kC, n, s));
        table.put_term(shared.terms, kB, s,
                       gradient.differentiate(steps[s], state.rate, d[s], input[s], kept[s],
                                              table.get(kB, n, s)));
        gradient.leave(state.decay(d[s]));
      }
      shared.states.set(n, gradient.d_h);
      shared.d_rates.set(n, gradient.d_rate);
      table.sum_terms(shared.terms, n);
    }

    pixels = own.read(segment);
    const V skip = shared.skip.get(0);
    V d_bias = shared.d_bias.get(0), d_skip = shared.d_skip.get(0);
    LOCKSTEP_EACH(s, kSteps) {
      const int pixel = pixels.at[s];
      const bool is_real = s < pixels.length;
      const V d_delta = steps[s].d_delta(shared.u.get(s), shared.slopes.get(s));
      own.template in<T>(a.d_delta, at.delta).store(pixel, d_delta, is_real);
      own.in(a.d_u, at.map).add(pixel, steps[s].d_u(d[s], d_y[s], skip));
      d_bias = d_bias + d_delta;
      d_skip = Lanes::fma(d_y[s], shared.u.get(s), d_skip);
    }
    shared.d_bias.set(0, d_bias);
    shared.d_skip.set(0, d_skip);
    table.write_sums(segment, own.has_task);
  }

  const auto parts = own.in(a.d_parameters, at.d_parameters);
  LOCKSTEP_KEEP_LOOP
  for (int n = 0; n < Shape::states(p); ++n) {
    const ScanState<Lanes> state{shared.rates.get(n), {}};
    parts.store(n * p.groups, state.d_stored(p, shared.d_rates.get(n)), own.is_on);
  }
  parts.store(Shape::states(p) * p.groups, shared.d_skip.get(0), own.is_on);
  parts.store((Shape::states(p) + 1) * p.groups, shared.d_bias.get(0), own.is_on);
}

}  // namespace lockstep::models::kernels
