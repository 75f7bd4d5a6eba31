#pragma once

// A thread follows its channels along one chunk of a route, a segment at a time. It issues all of a
// segment's loads before it uses any. A task has 32 channels, and a block is one warp.
//
// The steps beyond the end of a route run like any others, on loads that give zeros. With u, B, C
// and d_y zero, all that they add to a result is zero, so the arithmetic needs no test.
#include <lockstep/ops/kernels/gpu/scan_workspace.cuh>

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
    return in(array, 0).load((n * p.groups) + at.group).wide();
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

// Softplus is computed either way, since a branch would keep the steps from overlapping.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> step_size(const Scan& p, typename Lanes::V x) {
  const WithSlope<Lanes> soft = softplus<Lanes>(x, exp_of_minus_size<Lanes>(x));
  const auto choice = Lanes::splat(p.has_softplus ? -1 : 1);
  return {Lanes::if_negative(choice, soft.value, x),
          Lanes::if_negative(choice, soft.slope, Lanes::splat(1))};
}

}  // namespace lockstep::models::kernels
