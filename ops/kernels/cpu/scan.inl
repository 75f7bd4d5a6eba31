// The pixels of one segment of a route. A last one that is short is filled up with pixel 0, so that
// its loads need no test.
struct Segment {
  LOCKSTEP_KERNEL Segment(const Route& route, int index)
      : index(index),
        length(smaller(static_cast<int>(route.pixels) - (index * kSegment), kSegment)) {
    unsigned pixel = route.pixel_of(index * kSegment);
    for (int s = 0; s < kSegment; ++s, pixel = route.after(pixel))
      pixels[s] = s < length ? static_cast<int>(pixel) : 0;
  }

  int index;
  int length;
  int pixels[kSegment];
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define LOCKSTEP_EACH_STEP(s) for (int s = 0; s < kSegment; ++s)
// NOLINTEND(bugprone-macro-parentheses)

// One segment of as many channels as the lanes hold. The state passes between segments in memory.
// `kIsFull` promises all its pixels and channels, so that none has to be tested for. Otherwise the
// steps beyond the route's end have a size of zero, and change no state.
template <class Lanes, bool kHasOneState, bool kIsFull>
class SegmentScan {
  using V = typename Lanes::V;
  using Steps = V[kSegment];

 public:
  LOCKSTEP_KERNEL SegmentScan(const Scan& p, const ScanTask& at, const Segment& segment,
                              const Segment& next, int channel)
      : p_(p),
        at_(at),
        segment_(segment),
        next_(next),
        c_(channel),
        count_(kIsFull ? Lanes::kWidth : at.last_channel - channel) {}

  LOCKSTEP_KERNEL void forward() const {
    const auto& a = p_.arrays;
    Steps d, input, y;
    const V skip = load(a.D, at_.group * p_.channels);
    load_map(a.delta, at_.delta, d);
    load_map(a.u, at_.map, input);
    to_step_sizes(d);
    LOCKSTEP_EACH_STEP(s) {
      y[s] = skip * input[s];
      input[s] = input[s] * d[s];
    }
    for (int n = 0; n < states(); ++n) {
      ScanState<Lanes> state = state_before(n);
      LOCKSTEP_EACH_STEP(s) {
        if (n == 0) prefetch(a.y, at_.map, s);
        state.step(d[s], input[s], coefficient(a.B, n, s));
        y[s] = state.added_to(y[s], coefficient(a.C, n, s));
      }
      if (segment_.index < at_.last_segment)
        store(a.saved, saved_after(segment_.index, n), state.h);
    }
    add_to_map(a.y, y);
  }

  LOCKSTEP_KERNEL void backward() const {
    const auto& a = p_.arrays;
    Steps d, slope, u, d_y, d_u;
    StepGradient<Lanes> steps[kSegment];
    load_map(a.delta, at_.delta, d);
    load_map(a.u, at_.map, u);
    load_map<float>(a.d_y, at_.map, d_y);
    to_step_sizes(d, slope);
    LOCKSTEP_EACH_STEP(s) {
      d_y[s] = if_real(s, d_y[s]);
      steps[s] = {Lanes::splat(0), Lanes::splat(0)};
    }
    for (int n = 0; n < states(); ++n) differentiate_state(n, d, u, d_y, steps);

    const V skip = load(a.D, at_.group * p_.channels);
    V d_skip = Lanes::splat(0);
    V d_bias = Lanes::splat(0);
    LOCKSTEP_EACH_STEP(s) {
      const V d_delta = steps[s].d_delta(u[s], slope[s]);
      Lanes::store(a.d_delta, place(at_.delta, s), count_of(s), d_delta);
      d_bias = d_bias + d_delta;
      d_skip = Lanes::fma(d_y[s], u[s], d_skip);
      d_u[s] = steps[s].d_u(d[s], d_y[s], skip);
    }
    add_to_map(a.d_u, d_u);
    add_to_parameter(p_.states, d_skip);
    add_to_parameter(p_.states + 1, d_bias);
  }

 private:
  // Asks for one pixel of the next segment. These are spread over the arithmetic, because a CPU
  // would stall on a burst of them.
  LOCKSTEP_KERNEL void prefetch(const Array& array, int64_t map, int s) const {
    Lanes::prefetch(array, map + c_ + (next_.pixels[s] * p_.channels));
  }

  LOCKSTEP_KERNEL void differentiate_state(int n, const Steps& d, const Steps& u, const Steps& d_y,
                                           StepGradient<Lanes> (&steps)[kSegment]) const {
    const auto& a = p_.arrays;
    Steps decay, kept, terms;
    ScanState<Lanes> state = state_before(n);
    LOCKSTEP_EACH_STEP(s) {
      if (n == 0) prefetch(a.d_u, at_.map, s);
      decay[s] = state.decay(d[s]);
      kept[s] = state.step_and_keep(decay[s], d[s] * u[s], coefficient(a.B, n, s));
      terms[s] = d_y[s] * state.h;
    }
    add_to_states(p_.states + n, terms);

    const int64_t end = at_.ends + (n * p_.channels);
    StateGradient<Lanes> gradient{
        segment_.index == at_.last_segment ? Lanes::splat(0) : load(a.ends, end), Lanes::splat(0)};
    for (int s = kSegment - 1; s >= 0; --s) {
      if (n == 0) prefetch(a.d_delta, at_.delta, s);
      gradient.enter(d_y[s], coefficient(a.C, n, s));
      terms[s] = gradient.differentiate(steps[s], state.rate, d[s], d[s] * u[s], kept[s],
                                        coefficient(a.B, n, s));
      gradient.leave(decay[s]);
    }
    add_to_states(n, terms);
    store(a.ends, end, gradient.d_h);
    add_to_parameter(n, state.d_stored(p_, gradient.d_rate));
  }

  LOCKSTEP_KERNEL int states() const { return kHasOneState ? 1 : p_.states; }

  LOCKSTEP_KERNEL V load(const Array& array, int64_t at) const {
    return Lanes::template load<float>(array, at + c_, count_);
  }
  LOCKSTEP_KERNEL void store(const Array& array, int64_t at, V value) const {
    Lanes::template store<float>(array, at + c_, count_, value);
  }

  LOCKSTEP_KERNEL int64_t place(int64_t map, int s) const {
    return map + c_ + (segment_.pixels[s] * p_.channels);
  }
  LOCKSTEP_KERNEL int64_t saved_after(int64_t index, int n) const {
    return at_.saved + (((index * p_.states) + n) * p_.channels);
  }
  LOCKSTEP_KERNEL int length() const { return kIsFull ? kSegment : segment_.length; }
  LOCKSTEP_KERNEL int count_of(int s) const { return s < length() ? count_ : 0; }
  LOCKSTEP_KERNEL V if_real(int s, V value) const { return s < length() ? value : Lanes::splat(0); }

  // Of B or of C.
  LOCKSTEP_KERNEL float coefficient(const Array& array, int n, int s) const {
    return (floats(array) + at_.states + n)[segment_.pixels[s] * p_.pixel_stride];
  }

  LOCKSTEP_KERNEL ScanState<Lanes> state_before(int n) const {
    const auto& a = p_.arrays;
    return {
        ScanState<Lanes>::rate_of(p_, load(a.A, ((n * p_.groups) + at_.group) * p_.channels)),
        segment_.index > 0 ? load(a.saved, saved_after(segment_.index - 1, n)) : Lanes::splat(0)};
  }

  template <class T = void>
  LOCKSTEP_KERNEL void load_map(const Array& array, int64_t map, Steps& values) const {
    LOCKSTEP_EACH_STEP(s) values[s] = Lanes::template load<T>(array, place(map, s), count_);
  }

  // With one loop, a CPU would wait for each long chain of arithmetic before it saw the next.
  LOCKSTEP_KERNEL void to_step_sizes(Steps& d, V* slopes = nullptr) const {
    const V bias = load(p_.arrays.bias, at_.group * p_.channels);
    Steps small;
    LOCKSTEP_EACH_STEP(s) {
      prefetch(p_.arrays.delta, at_.delta, s);
      d[s] = d[s] + bias;
      small[s] = exp_of_minus_size<Lanes>(d[s]);
    }
    LOCKSTEP_EACH_STEP(s) {
      prefetch(p_.arrays.u, at_.map, s);
      if (slopes != nullptr) prefetch(p_.arrays.d_y, at_.map, s);
      const WithSlope<Lanes> size = p_.has_softplus ? softplus<Lanes>(d[s], small[s])
                                                    : WithSlope<Lanes>{d[s], Lanes::splat(1)};
      d[s] = if_real(s, size.value);
      if (slopes != nullptr) slopes[s] = if_real(s, size.slope);
    }
  }

  LOCKSTEP_KERNEL void add_to_map(const Array& map, const Steps& values) const {
    if (at_.route == 0) {
      LOCKSTEP_EACH_STEP(s)
        Lanes::template store<float>(map, place(at_.map, s), count_of(s), values[s]);
    } else {
      LOCKSTEP_EACH_STEP(s)
        accumulate<Lanes>(map, place(at_.map, s), count_of(s), values[s], false);
    }
  }

  LOCKSTEP_KERNEL void add_to_states(int column, Steps& terms) const {
    float* const first = floats(p_.arrays.d_states) + at_.d_states + column;
    Lanes::add_sums(terms, first, segment_.pixels, 2 * p_.states, length(),
                    c_ == at_.first_channel);
  }

  LOCKSTEP_KERNEL void add_to_parameter(int row, V value) const {
    accumulate<Lanes>(p_.arrays.d_parameters,
                      at_.d_parameters + (row * p_.groups * p_.channels) + c_, count_, value,
                      segment_.index == at_.last_segment);
  }

  const Scan& p_;
  const ScanTask& at_;
  const Segment& segment_;
  const Segment& next_;
  int c_;
  int count_;
};

#undef LOCKSTEP_EACH_STEP

// A task has many channels. Taking them segment by segment reads whole pixels in a row.
template <class Lanes, bool kIsBackward, bool kHasOneState>
__attribute__((noinline)) void scan_route(const Scan& problem, int task) {
  const Scan p = problem;
  const ScanTask at(p, task, 0);
  const Route route(p, at.route);
  for (int done = 0; done < p.segments; ++done) {
    const Segment segment(route, kIsBackward ? at.last_segment - done : done);
    const int following = segment.index + (kIsBackward ? -1 : 1);
    const Segment next(route, following < 0 ? 0 : following);
    for (int channel = at.first_channel; channel < at.last_channel; channel += Lanes::kWidth) {
      if (segment.length == kSegment && channel + Lanes::kWidth <= at.last_channel) {
        const SegmentScan<Lanes, kHasOneState, true> scan(p, at, segment, next, channel);
        kIsBackward ? scan.backward() : scan.forward();
      } else {
        const SegmentScan<Lanes, kHasOneState, false> scan(p, at, segment, next, channel);
        kIsBackward ? scan.backward() : scan.forward();
      }
    }
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const Scan& p, int64_t task) {
  if (p.stage == Stage::forward) return scan_route<Lanes, false, false>(p, task);
  p.states == 1 ? scan_route<Lanes, true, true>(p, task) : scan_route<Lanes, true, false>(p, task);
}
