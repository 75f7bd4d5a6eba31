// The pixels of one segment of a route. The odd routes go by columns, and the last two backwards.
//
// A last segment that is short goes on over valid pixels, with steps of size zero. Those change no
// state, so the loops over a segment need no branch, and a GPU can have all its loads in flight.
struct Segment {
  LOCKSTEP_KERNEL Segment(const ScanProblem& p, int route, int index) : index(index) {
    const int all = p.height * p.width;
    const int begin = index * kSegment;
    length = static_cast<int>(smaller(all - begin, kSegment));
    const bool by_columns = route % 2 == 1;
    const int stride = by_columns ? p.width : 1;
    int pixel = by_columns ? ((begin % p.height) * p.width) + (begin / p.height) : begin;
    LOCKSTEP_UNROLL
    for (int s = 0; s < kSegment; ++s) {
      const int valid = s < length ? pixel : 0;
      pixels[s] = route >= 2 ? all - 1 - valid : valid;
      pixel += stride;
      pixel -= pixel >= all ? all - 1 : 0;  // the top of the next column
    }
  }

  int index;
  int length;
  int pixels[kSegment];
};

// A task's place, and where it starts in each kind of array, before its channel is added.
struct ScanTask {
  LOCKSTEP_KERNEL ScanTask(const ScanProblem& p, int64_t task) {
    const auto run = static_cast<int>(task % p.runs);
    route = p.first_route + static_cast<int>(task / p.runs % p.routes);
    chunk = static_cast<int>(task / p.runs / p.routes % p.chunks);
    const int64_t sample = task / p.runs / p.routes / p.chunks;
    first_channel = run * p.channels_per_task;
    last_channel = static_cast<int>(smaller(first_channel + p.channels_per_task, p.channels));
    first_segment = chunk * p.segments_per_chunk;
    last_segment = static_cast<int>(smaller(first_segment + p.segments_per_chunk, p.segments)) - 1;

    const int64_t pixels = p.height * p.width;
    const int64_t row = (route * int64_t{p.batch}) + sample;
    map = sample * pixels * p.channels;
    delta = row * pixels * p.channels;
    states = (route * p.route_stride) + (sample * pixels * p.pixel_stride);
    saved = row * (p.segments - 1) * p.states * p.channels;
    ends = ((row * p.chunks) + chunk) * (p.states + 1) * p.channels;
    d_states = ((int64_t{run} * kRoutes * p.batch) + row) * pixels * 2 * p.states;
    d_parameters =
        ((((sample * p.chunks) + chunk) * (p.states + 2) * kRoutes) + route) * p.channels;
  }

  int route, chunk, first_channel, last_channel, first_segment, last_segment;
  int64_t map, delta, states, saved, ends, d_states, d_parameters;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define LOCKSTEP_EACH_STEP(s) LOCKSTEP_UNROLL for (int s = 0; s < kSegment; ++s)
#define LOCKSTEP_EACH_STEP_BACK(s) LOCKSTEP_UNROLL for (int s = kSegment - 1; s >= 0; --s)
// NOLINTEND(bugprone-macro-parentheses)

template <class Lanes>
LOCKSTEP_KERNEL typename Lanes::V scan_rate(const ScanProblem& p, int route, int n, int channel,
                                            int count) {
  const auto stored = Lanes::template load<float>(
      p.arrays.A, (((n * kRoutes) + route) * p.channels) + channel, count);
  return p.has_logs ? Lanes::splat(0) - Lanes::exp(stored) : stored;
}

// One segment of as many channels as the lanes hold. The state passes between segments in memory.
// `kIsFull` promises all its pixels and channels, so that a CPU need not test for each.
template <class Lanes, class T, bool kHasOneState, bool kIsFull = false>
class SegmentScan {
  using V = typename Lanes::V;
  using Steps = V[kSegment];

 public:
  LOCKSTEP_KERNEL SegmentScan(const ScanProblem& p, const ScanTask& at, const Segment& segment,
                              const Segment& next, int channel)
      : p_(p),
        at_(at),
        segment_(segment),
        next_(next),
        c_(channel),
        count_(kIsFull ? Lanes::kWidth : at.last_channel - channel) {}

  template <Stage kStage>
  LOCKSTEP_KERNEL void run() const {
    if constexpr (kStage == Stage::summarize) summarize();
    if constexpr (kStage == Stage::forward) forward();
    if constexpr (kStage == Stage::summarize_backward) summarize_backward();
    if constexpr (kStage == Stage::backward) backward();
  }

  // The state at the chunk's end, from a state of zero.
  LOCKSTEP_KERNEL void summarize() const {
    const auto& a = p_.arrays;
    const bool starts = segment_.index == at_.first_segment;
    Steps d, input;
    load_map<T>(a.delta, at_.delta, d);
    load_map<T>(a.u, at_.map, input);
    to_step_sizes(d, load(a.bias, at_.route * p_.channels));
    LOCKSTEP_EACH_STEP(s) input[s] = input[s] * d[s];
    for (int n = 0; n < states(); ++n) {
      float B[kSegment];
      load_states(a.B, n, B);
      const V rate = scan_rate<Lanes>(p_, at_.route, n, c_, count_);
      V h = starts ? Lanes::splat(0) : load(a.ends, end_of(n));
      LOCKSTEP_EACH_STEP(s)
      h = Lanes::fma(Lanes::exp(d[s] * rate), h, input[s] * Lanes::splat(B[s]));
      store(a.ends, end_of(n), h);
    }
    finish_summary(d, a.y, starts);
  }

  LOCKSTEP_KERNEL void forward() const {
    const auto& a = p_.arrays;
    Steps d, input, y;
    float B[kSegment], C[kSegment];
    V stored_rate, h;
    const auto load_state = [&](int n) __attribute__((always_inline)) {
      load_states(a.B, n, B);
      load_states(a.C, n, C);
      stored_rate = load(a.A, ((n * kRoutes) + at_.route) * p_.channels);
      h = state_before(n);
    };
    // All loads come before the first use of any, so that a GPU waits for them together.
    const V skip = load(a.D, at_.route * p_.channels);
    const V bias = load(a.bias, at_.route * p_.channels);
    load_state(0);
    load_map<T>(a.delta, at_.delta, d);
    load_map<T>(a.u, at_.map, input);
    to_step_sizes(d, bias);
    LOCKSTEP_EACH_STEP(s) {
      y[s] = skip * input[s];
      input[s] = input[s] * d[s];
    }
    for (int n = 0; n < states(); ++n) {
      if (n > 0) load_state(n);
      const V rate = p_.has_logs ? Lanes::splat(0) - Lanes::exp(stored_rate) : stored_rate;
      LOCKSTEP_EACH_STEP(s) {
        if (n == 0) prefetch(a.y, at_.map, s);
        h = Lanes::fma(Lanes::exp(d[s] * rate), h, input[s] * Lanes::splat(B[s]));
        y[s] = Lanes::fma(h, Lanes::splat(C[s]), y[s]);
      }
      // The state after a chunk has come from the carry.
      if (segment_.index < at_.last_segment) store(a.saved, saved_after(segment_.index, n), h);
    }
    add_to_map(a.y, y);
  }

  // The gradient of the state before the chunk, from a gradient of zero after it.
  LOCKSTEP_KERNEL void summarize_backward() const {
    const auto& a = p_.arrays;
    const bool starts = segment_.index == at_.last_segment;
    Steps d, d_y;
    load_map<T>(a.delta, at_.delta, d);
    load_map<float>(a.d_y, at_.map, d_y);
    to_step_sizes(d, load(a.bias, at_.route * p_.channels));
    LOCKSTEP_EACH_STEP(s) d_y[s] = if_real(s, d_y[s]);
    for (int n = 0; n < states(); ++n) {
      float C[kSegment];
      load_states(a.C, n, C);
      const V rate = scan_rate<Lanes>(p_, at_.route, n, c_, count_);
      V d_h = starts ? Lanes::splat(0) : load(a.ends, end_of(n));
      LOCKSTEP_EACH_STEP_BACK(s)
      d_h = Lanes::fma(d_y[s], Lanes::splat(C[s]), d_h) * Lanes::exp(d[s] * rate);
      store(a.ends, end_of(n), d_h);
    }
    finish_summary(d, a.d_u, starts);
  }

  LOCKSTEP_KERNEL void backward() const {
    const auto& a = p_.arrays;
    // d_input is the gradient of d·u, and d_decay that of d through exp(d·A).
    Steps d, slope, u, d_y, d_input, d_decay;
    load_map<T>(a.delta, at_.delta, d);
    load_map<T>(a.u, at_.map, u);
    load_map<float>(a.d_y, at_.map, d_y);
    const V bias = load(a.bias, at_.route * p_.channels);
    const V skip = load(a.D, at_.route * p_.channels);
    to_step_sizes(d, bias, slope);
    LOCKSTEP_EACH_STEP(s) {
      d_y[s] = if_real(s, d_y[s]);
      d_input[s] = d_decay[s] = Lanes::splat(0);
    }
    for (int n = 0; n < states(); ++n) differentiate_state(n, d, u, d_y, d_input, d_decay);

    V d_skip = Lanes::splat(0);
    V d_bias = Lanes::splat(0);
    LOCKSTEP_EACH_STEP(s) {
      const V d_delta = Lanes::fma(d_input[s], u[s], d_decay[s]) * slope[s];
      Lanes::template store<T>(a.d_delta, place(at_.delta, s), count_of(s), d_delta);
      d_bias = d_bias + d_delta;
      d_skip = Lanes::fma(d_y[s], u[s], d_skip);
      d_input[s] = Lanes::fma(d_input[s], d[s], d_y[s] * skip);
    }
    add_to_map(a.d_u, d_input);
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
                                           Steps& d_input, Steps& d_decay) const {
    const auto& a = p_.arrays;
    const float* const B = floats(a.B) + at_.states + n;
    const float* const C = floats(a.C) + at_.states + n;
    const V rate = scan_rate<Lanes>(p_, at_.route, n, c_, count_);
    Steps decay, kept, terms;
    V h = state_before(n);
    LOCKSTEP_EACH_STEP(s) {
      if (n == 0) prefetch(a.d_u, at_.map, s);
      decay[s] = Lanes::exp(d[s] * rate);
      kept[s] = decay[s] * h;
      h = Lanes::fma(d[s] * u[s], Lanes::splat(B[segment_.pixels[s] * p_.pixel_stride]), kept[s]);
      terms[s] = d_y[s] * h;
    }
    add_to_states(p_.states + n, terms);

    V d_h = segment_.index + 1 == p_.segments ? Lanes::splat(0) : load(a.ends, end_of(n));
    V d_rate = Lanes::splat(0);
    LOCKSTEP_EACH_STEP_BACK(s) {
      if (n == 0) prefetch(a.d_delta, at_.delta, s);
      const int pixel = segment_.pixels[s] * p_.pixel_stride;
      d_h = Lanes::fma(d_y[s], Lanes::splat(C[pixel]), d_h);
      terms[s] = d_h * d[s] * u[s];
      d_input[s] = Lanes::fma(d_h, Lanes::splat(B[pixel]), d_input[s]);
      const V d_exponent = d_h * kept[s];
      d_decay[s] = Lanes::fma(d_exponent, rate, d_decay[s]);
      d_rate = Lanes::fma(d_exponent, d[s], d_rate);
      d_h = d_h * decay[s];
    }
    add_to_states(n, terms);
    store(a.ends, end_of(n), d_h);
    add_to_parameter(n, p_.has_logs ? d_rate * rate : d_rate);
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
  LOCKSTEP_KERNEL int64_t end_of(int n) const { return at_.ends + (n * p_.channels); }
  LOCKSTEP_KERNEL int64_t saved_after(int64_t index, int n) const {
    return at_.saved + (((index * p_.states) + n) * p_.channels);
  }
  LOCKSTEP_KERNEL int length() const { return kIsFull ? kSegment : segment_.length; }
  LOCKSTEP_KERNEL int count_of(int s) const { return s < length() ? count_ : 0; }
  LOCKSTEP_KERNEL V if_real(int s, V value) const { return s < length() ? value : Lanes::splat(0); }

  LOCKSTEP_KERNEL V state_before(int n) const {
    return Lanes::template load<float>(p_.arrays.saved, saved_after(segment_.index - 1, n) + c_,
                                       segment_.index > 0 ? count_ : 0);
  }

  template <class Stored>
  LOCKSTEP_KERNEL void load_map(const Array& array, int64_t map, Steps& values) const {
    LOCKSTEP_EACH_STEP(s) values[s] = Lanes::template load<Stored>(array, place(map, s), count_);
  }

  LOCKSTEP_KERNEL void load_states(const Array& array, int n, float (&values)[kSegment]) const {
    const float* const first = floats(array) + at_.states + n;
    LOCKSTEP_EACH_STEP(s) values[s] = first[segment_.pixels[s] * p_.pixel_stride];
  }

  // With one loop, a CPU would wait for each long chain of arithmetic before it saw the next.
  LOCKSTEP_KERNEL void to_step_sizes(Steps& d, V bias, V* slopes = nullptr) const {
    Lanes::start_loads();
    Steps small;
    LOCKSTEP_EACH_STEP(s) {
      prefetch(p_.arrays.delta, at_.delta, s);
      d[s] = d[s] + bias;
      small[s] = Lanes::exp(Lanes::if_negative(d[s], d[s], Lanes::splat(0) - d[s]));
    }
    LOCKSTEP_EACH_STEP(s) {
      prefetch(p_.arrays.u, at_.map, s);
      if (slopes != nullptr) prefetch(p_.arrays.d_y, at_.map, s);
      const WithSlope<Lanes> size = softplus<Lanes>(d[s], small[s]);
      d[s] = if_real(s, size.value);
      if (slopes != nullptr) slopes[s] = if_real(s, size.slope);
    }
  }

  // A chunk's decays multiply to exp(A · Σ d). The first route also clears the map that all will
  // add to.
  LOCKSTEP_KERNEL void finish_summary(const Steps& d, const Array& map, bool starts) const {
    V total = Lanes::splat(0);
    LOCKSTEP_UNROLL
    for (const V& size : d) total = total + size;
    accumulate<Lanes>(p_.arrays.ends, end_of(p_.states) + c_, count_, total, starts);
    if (at_.route != 0 || map.data == nullptr) return;
    LOCKSTEP_EACH_STEP(s)
    Lanes::template store<float>(map, place(at_.map, s), count_of(s), Lanes::splat(0));
  }

  LOCKSTEP_KERNEL void add_to_map(const Array& map, const Steps& values) const {
    if (p_.routes < kRoutes && at_.route == 0) {
      LOCKSTEP_EACH_STEP(s)
      Lanes::template store<float>(map, place(at_.map, s), count_of(s), values[s]);
    } else {
      // A GPU does not wait for these. With one route at a time, their order is fixed too.
      LOCKSTEP_EACH_STEP(s)
      Lanes::add_atomically(floats(map) + place(at_.map, s), count_, s < length(), values[s]);
    }
  }

  LOCKSTEP_KERNEL void add_to_states(int column, Steps& terms) const {
    float* const first = floats(p_.arrays.d_states) + at_.d_states + column;
    Lanes::add_sums(terms, first, segment_.pixels, 2 * p_.states, length(),
                    c_ == at_.first_channel);
  }

  LOCKSTEP_KERNEL void add_to_parameter(int row, V value) const {
    accumulate<Lanes>(p_.arrays.d_parameters, at_.d_parameters + (row * kRoutes * p_.channels) + c_,
                      count_, value, segment_.index == at_.last_segment);
  }

  const ScanProblem& p_;
  const ScanTask& at_;
  const Segment& segment_;
  const Segment& next_;
  int c_;
  int count_;
};

// On a CPU a task has many channels. Taking them segment by segment reads whole pixels in a row.
template <class Lanes, class T, Stage kStage, bool kHasOneState>
LOCKSTEP_KERNEL void run_task(const Scan<kStage, kHasOneState>& p, int64_t task) {
  const ScanTask at(p, task);
  for (int done = 0; done <= at.last_segment - at.first_segment; ++done) {
    const Segment segment(
        p, at.route, kStage <= Stage::forward ? at.first_segment + done : at.last_segment - done);
    const int following = segment.index + (kStage <= Stage::forward ? 1 : -1);
    const Segment next(p, at.route, following < 0 ? 0 : following);
    for (int channel = at.first_channel; channel < at.last_channel; channel += Lanes::kWidth) {
      if constexpr (!Lanes::kSpansATask) {
        if (segment.length == kSegment && channel + Lanes::kWidth <= at.last_channel) {
          SegmentScan<Lanes, T, kHasOneState, true>(p, at, segment, next, channel)
              .template run<kStage>();
          continue;
        }
      }
      SegmentScan<Lanes, T, kHasOneState>(p, at, segment, next, channel).template run<kStage>();
      if constexpr (Lanes::kSpansATask) break;
    }
  }
}

// Forward leaves the state after each chunk in `saved`. Backward replaces each chunk's summary with
// the gradient of the state after it.
template <class Lanes, class T>
LOCKSTEP_KERNEL void run_task(const ScanCarry& p, int64_t task) {
  using V = typename Lanes::V;
  const auto& a = p.arrays;
  const auto n = static_cast<int>(task % p.states);
  const int64_t rows = task / p.states / p.runs;
  const ScanTask at(p, (((rows / kRoutes * p.chunks * kRoutes) + (rows % kRoutes)) * p.runs) +
                           (task / p.states % p.runs));
  const int64_t stride = int64_t{p.states + 1} * p.channels;
  for (int c = at.first_channel; c < at.last_channel; c += Lanes::kWidth) {
    const V rate = scan_rate<Lanes>(p, at.route, n, c, at.last_channel - c);
    V h = Lanes::splat(0);
    for (int done = 0; done < p.chunks; done += kSegment) {
      V own[kSegment], total[kSegment];
      int chunks[kSegment], counts[kSegment];
      LOCKSTEP_EACH_STEP(s) {
        chunks[s] = p.is_backward ? p.chunks - 1 - done - s : done + s;
        counts[s] = done + s < p.chunks ? at.last_channel - c : 0;
        const int64_t end = at.ends + (chunks[s] * stride) + c;
        own[s] = Lanes::template load<float>(a.ends, end + (n * p.channels), counts[s]);
        total[s] = Lanes::template load<float>(a.ends, end + (p.states * p.channels), counts[s]);
      }
      LOCKSTEP_EACH_STEP(s) {
        if (p.is_backward)
          Lanes::template store<float>(
              a.ends, at.ends + (chunks[s] * stride) + (n * p.channels) + c, counts[s], h);
        h = Lanes::fma(Lanes::exp(total[s] * rate), h, own[s]);
        if (p.is_backward || chunks[s] + 1 >= p.chunks) continue;
        const int64_t last_segment = (int64_t{chunks[s] + 1} * p.segments_per_chunk) - 1;
        Lanes::template store<float>(
            a.saved, at.saved + (((last_segment * p.states) + n) * p.channels) + c, counts[s], h);
      }
    }
  }
}

#undef LOCKSTEP_EACH_STEP
#undef LOCKSTEP_EACH_STEP_BACK
