#pragma once

// A thread follows its channels along one chunk of a route, a segment at a time. It issues all of a
// segment's loads before it uses any. A task has 32 channels, and a block is one warp.
//
// The steps beyond the end of a route run like any others, on loads that give zeros. With u, B, C
// and d_y zero, all that they add to a result is zero, so the arithmetic needs no test.
#include <lockstep/models/kernels/gpu/scan_workspace.cuh>

namespace lockstep::models::kernels {

// A thread's place. One that is beyond the last task or channel is off. It takes the place of
// another thread, but has no real steps, so that it can take part in the warp's sums.
template <class Shape>
struct ScanThread {
  static constexpr int kChannels = Shape::kChannels;
  using Lanes = ThreadLanes<kChannels>;
  using V = typename Lanes::V;

  LOCKSTEP_KERNEL explicit ScanThread(const Scan& p)
      : p(p),
        at(p, smaller(task(), static_cast<int>(p.tasks) - 1), static_cast<int>(blockIdx.y)),
        route(p, at.route),
        has_task(task() < p.tasks) {
    const int own = at.first_channel + (Shape::thread_in_task() * kChannels);
    is_on = has_task && own < p.channels;
    channel = is_on ? own : at.first_channel;
  }

  static LOCKSTEP_KERNEL int task() { return (blockIdx.x * kChannels) + Shape::task_in_warp(); }

  /// This thread's channels in each row of an array.
  template <class T = float>
  LOCKSTEP_KERNEL Span<T, kChannels> in(const Array& array, int64_t first) const {
    return {array, first + channel, p.channels};
  }

  LOCKSTEP_KERNEL V parameter(const Array& array, int n = 0) const {
    return in(array, 0).load((n * kRoutes) + at.route).wide();
  }
  LOCKSTEP_KERNEL V rate(int n) const {
    return ScanState<Lanes>::rate_of(p, parameter(p.arrays.A, n));
  }
  LOCKSTEP_KERNEL Span<float, kChannels> saved_after(int64_t segment) const {
    return in(p.arrays.saved, at.saved + (segment * Shape::states(p) * p.channels));
  }
  LOCKSTEP_KERNEL Span<float, kChannels> ends() const { return in(p.arrays.ends, at.ends); }

  // A chunk's decays multiply to exp(rate · Σ d), so that sum completes its summary.
  template <class States>
  LOCKSTEP_KERNEL void write_summary(States& states, V total_size) const {
    LOCKSTEP_KEEP_LOOP
    for (int n = 0; n < Shape::states(p); ++n) ends().store(n, states.get(n), is_on);
    ends().store(Shape::states(p), total_size, is_on);
  }

  // The first route's summary also clears the map that all routes will add to.
  LOCKSTEP_KERNEL void clear(const Array& map, int pixel, bool is_real) const {
    in(map, at.map).store(pixel, {}, is_real && at.route == 0);
  }

  /// Each part of a segment's work starts with this, and so makes its addresses anew.
  LOCKSTEP_KERNEL Pixels<Shape::kSteps> read(SharedSegment<Shape>& segment) {
    channel = forget(channel);
    Pixels<Shape::kSteps> pixels = segment.read();
    if (!is_on) pixels.length = 0;
    return pixels;
  }

  const Scan& p;
  ScanTask at;
  Route route;
  bool has_task, is_on;
  int channel;
};

template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> step_size(typename Lanes::V x) {
  return softplus<Lanes>(x, exp_of_minus_size<Lanes>(x));
}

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
      d[s] = step_size<Lanes>(delta[s].wide() + bias).value;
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
      d[s] = step_size<Lanes>(delta[s].wide() + bias).value;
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
      const WithSlope<Lanes> size = step_size<Lanes>(delta[s].wide() + bias);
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
    parts.store(n * kRoutes, state.d_stored(p, shared.d_rates.get(n)), own.is_on);
  }
  parts.store(Shape::states(p) * kRoutes, shared.d_skip.get(0), own.is_on);
  parts.store((Shape::states(p) + 1) * kRoutes, shared.d_bias.get(0), own.is_on);
}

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
