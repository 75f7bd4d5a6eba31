#pragma once

// What a warp of the scan keeps in shared memory. A thread's registers are full with its channels'
// values for each step of one segment. The rest waits here: what all threads of a task need, and
// what a thread needs only once for each state.
#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

/// How many channels a thread has, how long a segment is, and how many states there may be.
template <int kThreadChannels, int kSegmentSteps, int kStateLimit>
struct ScanShape {
  static constexpr int kChannels = kThreadChannels;
  static constexpr int kSteps = kSegmentSteps;
  static constexpr int kMostStates = kStateLimit;
  /// A task has 32 channels, so a warp has kChannels tasks.
  static constexpr int kThreadsPerTask = kWarp / kChannels;

  static LOCKSTEP_KERNEL int states(const Scan& p) {
    __builtin_assume(p.states > 0);
    return kMostStates == 1 ? 1 : p.states;
  }
  static LOCKSTEP_KERNEL unsigned task_in_warp() {
    return kChannels == 1 ? 0 : threadIdx.x / kThreadsPerTask;
  }
  static LOCKSTEP_KERNEL unsigned thread_in_task() { return threadIdx.x % kThreadsPerTask; }
};

struct OneState : ScanShape<kPack, kShortSegment, 1> {};
/// Backward has the registers for only half as many channels.
struct OneStateBackward : ScanShape<kPack / 2, kShortSegment, 1> {};
struct ManyStates : ScanShape<1, kSegment, kMostGpuStates> {};

/// Values of a thread's channels that it alone uses, for each state or for each step.
template <class Shape, int kCount>
class Slots {
 public:
  using V = Pack<Shape::kChannels>;

  LOCKSTEP_KERNEL V get(int index) { return memory_.template load<Shape::kChannels>(place(index)); }
  LOCKSTEP_KERNEL void set(int index, V x) { memory_.store(place(index), x); }

 private:
  static LOCKSTEP_KERNEL int place(int index) {
    return ((index * kWarp) + threadIdx.x) * Shape::kChannels;
  }

  Shared<kCount * kWarp * Shape::kChannels> memory_;
};

/// The pixels of a segment. A last one that is short is filled up with the route's last pixel.
template <int kSteps>
struct Pixels {
  int at[kSteps];
  /// The steps that are left of the route, which may be more than the segment's.
  int length;
};

/// Each thread works out one pixel of a segment, for the others too.
template <class Shape>
class SharedSegment {
 public:
  static constexpr int kSteps = Shape::kSteps;

  LOCKSTEP_KERNEL void go_to(const Route& route, int index) {
    const unsigned step = (index * kSteps) + (threadIdx.x % kSteps);
    const unsigned pixel = route.pixel_of(smaller(step, route.pixels - 1));
    __syncwarp();  // All threads are done with the last segment, and with its table too.
    memory_.template store<1>(threadIdx.x, {__uint_as_float(pixel)});
    memory_.template store<1>(kWarp + threadIdx.x,
                              {__uint_as_float(route.pixels - (index * kSteps))});
    __syncwarp();
  }

  /// So many steps, from one that is a multiple of their number. Reading them again for each use
  /// keeps them out of the registers in between.
  template <int kCount = kSteps>
  LOCKSTEP_KERNEL Pixels<kCount> read(int first = 0) {
    constexpr int kAtOnce = kCount < 4 ? kCount : 4;
    const int place = (threadIdx.x / kSteps * kSteps) + first;
    Pixels<kCount> pixels;
    LOCKSTEP_EACH(i, kCount / kAtOnce) {
      const Pack<kAtOnce> some = memory_.template load<kAtOnce>(place + (i * kAtOnce));
      LOCKSTEP_EACH(s, kAtOnce) pixels.at[(i * kAtOnce) + s] = __float_as_uint(some.values[s]);
    }
    pixels.length =
        __float_as_uint(memory_.template load<1>(kWarp + threadIdx.x).values[0]) - first;
    return pixels;
  }

 private:
  Shared<2 * kWarp> memory_;
};

enum Coefficient : uint8_t { kB, kC };

/// A task's B and C for one segment, with a row of steps for each state. Backward replaces each row
/// with its gradient.
template <class Shape>
class CoefficientTable {
  static constexpr int kSteps = Shape::kSteps;
  static constexpr int kRows = 2 * Shape::kMostStates;
  // Each thread moves so many neighbouring entries between global memory and the table.
  static constexpr int kOwn = kRows * kSteps / Shape::kThreadsPerTask;
  static constexpr int kAtOnce = kOwn < 4 ? kOwn : 4;
  // Padding puts the rows of neighbouring threads into different banks.
  static constexpr int kRow = kOwn == kSteps ? kSteps + 4 : kSteps;
  static constexpr int kTermsRow = (2 * kSteps) + 4;

 public:
  using Entries = Shared<Shape::kChannels * kRows * kRow>;
  /// A row for each thread, with its parts of the gradients of one state's B and C.
  using Terms = Shared<kWarp * kTermsRow>;

  LOCKSTEP_KERNEL CoefficientTable(const Scan& p, const ScanTask& at, Entries& table)
      : table_(table),
        source_(own_coefficient() == kB ? p.arrays.B : p.arrays.C, at.states + own_state(),
                p.pixel_stride),
        target_(p.arrays.d_states,
                at.d_states + (own_coefficient() * Shape::states(p)) + own_state(),
                2 * Shape::states(p)),
        has_state_(own_state() < Shape::states(p)),
        // A summary needs only one of B and C.
        has_source_(has_state_ && source_.exists()) {}

  LOCKSTEP_KERNEL void fetch(SharedSegment<Shape>& segment) {
    const Pixels<kOwn> pixels = own_pixels(segment);
    const int length = has_source_ ? pixels.length : 0;
    LOCKSTEP_EACH(i, kOwn)
      fetched_[i / kAtOnce].values[i % kAtOnce] =
          source_.load(pixels.at[i], i < length).wide().values[0];
  }

  LOCKSTEP_KERNEL void share() const {
    LOCKSTEP_EACH(i, kOwn / kAtOnce) table_.store(own_place() + (i * kAtOnce), fetched_[i]);
    __syncwarp();
  }

  // The compiler merges the calls for four steps into one load.
  LOCKSTEP_KERNEL float get(Coefficient which, int n, int s) const {
    return table_.template load<4>(place(which, n, s / 4 * 4)).values[s % 4];
  }

  /// Notes this thread's part of a gradient. The terms of C must come in the order of the steps,
  /// and those of B in the opposite one.
  LOCKSTEP_KERNEL void put_term(Terms& terms, Coefficient which, int s,
                                Pack<Shape::kChannels> term) {
    pending_.values[s % 4] = ThreadLanes<Shape::kChannels>::sum(term);
    if (s % 4 == (which == kC ? 3 : 0))
      terms.store((threadIdx.x * kTermsRow) + (which * kSteps) + (s / 4 * 4), pending_);
  }

  /// Sums the terms over the task's threads, in place of that state's B and C. Each thread first
  /// adds up four columns of a quarter of the rows.
  LOCKSTEP_KERNEL void sum_terms(Terms& terms, int n) const {
    static_assert(Shape::kThreadsPerTask == 2 * kSteps, "Each thread gets one of the sums.");
    constexpr int kQuarter = Shape::kThreadsPerTask / 4;
    const unsigned first_row = threadIdx.x / kQuarter * kQuarter;
    const unsigned first_column = threadIdx.x % kQuarter * 4;
    const auto part = [&](int row) {
      return terms.template load<4>(((first_row + row) * kTermsRow) + first_column);
    };
    __syncwarp();
    Pack<4> sums = part(0);
    LOCKSTEP_EACH(row, kQuarter - 1) sums = sums + part(row + 1);
    const unsigned column = first_column + (Shape::thread_in_task() / kQuarter);
    table_.template store<1>(place(column / kSteps, n, column % kSteps),
                             {transposed_sum<kQuarter>(sums)});
    __syncwarp();
  }

  LOCKSTEP_KERNEL void write_sums(SharedSegment<Shape>& segment, bool is_on) const {
    const Pixels<kOwn> pixels = own_pixels(segment);
    const int length = is_on && has_state_ ? pixels.length : 0;
    Pack<kAtOnce> sums[kOwn / kAtOnce];
    LOCKSTEP_EACH(i, kOwn / kAtOnce)
      sums[i] = table_.template load<kAtOnce>(own_place() + (i * kAtOnce));
    LOCKSTEP_EACH(i, kOwn)
      target_.store(pixels.at[i], {sums[i / kAtOnce].values[i % kAtOnce]}, i < length);
  }

 private:
  static LOCKSTEP_KERNEL int own_row() { return Shape::thread_in_task() * kOwn / kSteps; }
  static LOCKSTEP_KERNEL int own_step() { return Shape::thread_in_task() * kOwn % kSteps; }
  static LOCKSTEP_KERNEL int own_coefficient() { return own_row() / Shape::kMostStates; }
  static LOCKSTEP_KERNEL int own_state() { return own_row() % Shape::kMostStates; }
  static LOCKSTEP_KERNEL int own_place() { return place(kB, own_row(), own_step()); }
  static LOCKSTEP_KERNEL Pixels<kOwn> own_pixels(SharedSegment<Shape>& segment) {
    return segment.template read<kOwn>(own_step());
  }
  static LOCKSTEP_KERNEL int place(int which, int n, int s) {
    return (((Shape::task_in_warp() * kRows) + (which * Shape::kMostStates) + n) * kRow) + s;
  }

  Entries& table_;
  Span<float, 1> source_, target_;
  bool has_state_, has_source_;
  Pack<kAtOnce> fetched_[kOwn / kAtOnce];
  Pack<4> pending_;
};

// One variable holds it all, so that one register has the address of each part.
template <class Shape>
struct Workspace {
  SharedSegment<Shape> segment;
  typename CoefficientTable<Shape>::Entries table;
  /// Backward keeps the states' gradients in `states`.
  Slots<Shape, Shape::kMostStates> rates, states;
};

template <class Shape>
struct BackwardWorkspace : Workspace<Shape> {
  Slots<Shape, Shape::kMostStates> before, d_rates;
  Slots<Shape, Shape::kSteps> u, slopes;
  Slots<Shape, 1> bias, skip, d_bias, d_skip;
  typename CoefficientTable<Shape>::Terms terms;
};

}  // namespace lockstep::models::kernels
