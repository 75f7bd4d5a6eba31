// The scan of one route, for as many channels as a `Lanes` holds: a CPU's vector, or a GPU's
// thread. Channels are independent, so nothing here depends on how many that is.
//
// It has no include guard, because Highway compiles it once for each instruction set.

// The pixels of one segment of a route. The odd routes go by columns, and the last two backwards.
struct Segment {
  template <class T>
  LOCKSTEP_KERNEL Segment(const Problem<T>& problem, int route, int index) {
    const int begin = index * kSegment;
    const int left = problem.pixels() - begin;
    length = left < kSegment ? left : kSegment;
    const bool by_columns = route % 2 == 1;
    const int stride = by_columns ? problem.width : 1;
    int pixel =
        by_columns ? ((begin % problem.height) * problem.width) + (begin / problem.height) : begin;
    LOCKSTEP_UNROLL
    for (int& place : pixels) {
      place = route >= 2 ? problem.pixels() - 1 - pixel : pixel;
      pixel += stride;
      if (pixel >= problem.pixels()) pixel -= problem.pixels() - 1;  // the top of the next column
    }
  }

  int length;
  int pixels[kSegment];
};

// Where one route of one sample starts in each kind of array, at a given channel.
struct Offsets {
  template <class T>
  LOCKSTEP_KERNEL Offsets(const Problem<T>& p, int route, int sample, int channel) {
    const int64_t row = (int64_t{route} * p.batch) + sample;
    map = (int64_t{sample} * p.pixels() * p.channels) + channel;
    delta = (row * p.pixels() * p.channels) + channel;
    states = row * p.pixels() * p.states;
    saved = (row * (p.segments() - 1) * p.states * p.channels) + channel;
    row_states = (row * p.states * p.channels) + channel;
    row_channels = (row * p.channels) + channel;
    rates = (route * p.states * p.channels) + channel;
    channels = (route * p.channels) + channel;
  }

  int64_t map, delta, states, saved, row_states, row_channels;
  int rates, channels;
};

// Loops run to kSegment and test the length, so that a GPU unrolls them and uses registers.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define LOCKSTEP_EACH_STEP(s)        \
  LOCKSTEP_UNROLL                    \
  for (int s = 0; s < kSegment; ++s) \
    if (s < segment.length)
// NOLINTEND(bugprone-macro-parentheses)

template <class Lanes, class T>
LOCKSTEP_KERNEL void scan_forward(const Lanes& lanes, const Problem<T>& p, int route, int sample,
                                  int channel) {
  using V = typename Lanes::V;
  const Offsets at(p, route, sample, channel);
  const int E = p.channels;
  const int N = p.states;
  const V bias = lanes.load(p.bias + at.channels);
  const V skip = lanes.load(p.D + at.channels);

  for (int index = 0; index < p.segments(); ++index) {
    const Segment segment(p, route, index);
    V d[kSegment], input[kSegment], y[kSegment];
    LOCKSTEP_EACH_STEP(s) {
      d[s] = lanes.load(p.delta + at.delta + (segment.pixels[s] * E));
      input[s] = lanes.load(p.u + at.map + (segment.pixels[s] * E));
    }
    LOCKSTEP_EACH_STEP(s) {
      d[s] = lanes.softplus(d[s] + bias).value;
      y[s] = skip * input[s];
      input[s] = d[s] * input[s];
    }
    for (int n = 0; n < N; ++n) {
      const V rate = lanes.load(p.A + at.rates + (n * E));
      const int64_t saved = at.saved + (((int64_t{index} * N) + n) * E);
      V h = index > 0 ? lanes.load(p.saved + saved - (N * E)) : lanes.splat(0);
      LOCKSTEP_EACH_STEP(s) {
        const int64_t state = at.states + (segment.pixels[s] * N) + n;
        h = (lanes.exp(d[s] * rate) * h) + (input[s] * lanes.splat(p.B[state]));
        y[s] = y[s] + (h * lanes.splat(p.C[state]));
      }
      if (index + 1 < p.segments()) lanes.store(p.saved + saved, h);
    }
    LOCKSTEP_EACH_STEP(s) lanes.add_to(p.y + at.map + (segment.pixels[s] * E), y[s]);
  }
}

template <class Lanes, class T>
LOCKSTEP_KERNEL void scan_backward(const Lanes& lanes, const Problem<T>& p, int route, int sample,
                                   int channel) {
  using V = typename Lanes::V;
  const Offsets at(p, route, sample, channel);
  const int E = p.channels;
  const int N = p.states;
  const V bias = lanes.load(p.bias + at.channels);
  const V skip = lanes.load(p.D + at.channels);
  V d_skip = lanes.splat(0);
  V d_bias = lanes.splat(0);

  for (int index = p.segments() - 1; index >= 0; --index) {
    const Segment segment(p, route, index);
    // d_input is the gradient of d·u, and d_decay that of d through exp(d·A).
    V d[kSegment], slope[kSegment], u[kSegment], d_y[kSegment];
    V d_input[kSegment], d_decay[kSegment];
    LOCKSTEP_EACH_STEP(s) {
      d[s] = lanes.load(p.delta + at.delta + (segment.pixels[s] * E));
      u[s] = lanes.load(p.u + at.map + (segment.pixels[s] * E));
      d_y[s] = lanes.load(p.d_y + at.map + (segment.pixels[s] * E));
    }
    LOCKSTEP_EACH_STEP(s) {
      const auto softplus = lanes.softplus(d[s] + bias);
      d[s] = softplus.value;
      slope[s] = softplus.slope;
      d_input[s] = d_decay[s] = lanes.splat(0);
    }

    for (int n = 0; n < N; ++n) {
      const V rate = lanes.load(p.A + at.rates + (n * E));
      V decay[kSegment], kept[kSegment];
      V h = index > 0 ? lanes.load(p.saved + at.saved + (((int64_t{index - 1} * N) + n) * E))
                      : lanes.splat(0);
      LOCKSTEP_EACH_STEP(s) {
        const int64_t state = at.states + (segment.pixels[s] * N) + n;
        decay[s] = lanes.exp(d[s] * rate);
        kept[s] = decay[s] * h;
        h = kept[s] + (d[s] * u[s] * lanes.splat(p.B[state]));
        lanes.add_sum_to(p.d_C + state, d_y[s] * h);
      }

      float* const carry = p.carry + at.row_states + (n * E);
      V d_h = lanes.load(carry);
      V d_rate = lanes.splat(0);
      LOCKSTEP_UNROLL
      for (int s = kSegment - 1; s >= 0; --s) {
        if (s >= segment.length) continue;
        const int64_t state = at.states + (segment.pixels[s] * N) + n;
        d_h = d_h + (d_y[s] * lanes.splat(p.C[state]));
        lanes.add_sum_to(p.d_B + state, d_h * d[s] * u[s]);
        d_input[s] = d_input[s] + (d_h * lanes.splat(p.B[state]));
        const V d_exponent = d_h * kept[s];
        d_decay[s] = d_decay[s] + (d_exponent * rate);
        d_rate = d_rate + (d_exponent * d[s]);
        d_h = d_h * decay[s];
      }
      lanes.store(carry, d_h);
      lanes.add_to(p.d_A + at.row_states + (n * E), d_rate);
    }

    LOCKSTEP_EACH_STEP(s) {
      const V d_delta = ((d_input[s] * u[s]) + d_decay[s]) * slope[s];
      lanes.store(p.d_delta + at.delta + (segment.pixels[s] * E), d_delta);
      lanes.add_to(p.d_u + at.map + (segment.pixels[s] * E), (d_input[s] * d[s]) + (d_y[s] * skip));
      d_bias = d_bias + d_delta;
      d_skip = d_skip + (d_y[s] * u[s]);
    }
  }
  lanes.store(p.d_D + at.row_channels, d_skip);
  lanes.store(p.d_bias + at.row_channels, d_bias);
}

#undef LOCKSTEP_EACH_STEP

template <Pass kPass, class Lanes, class T>
LOCKSTEP_KERNEL void scan_route(const Lanes& lanes, const Problem<T>& problem, int route,
                                int sample, int channel) {
  if constexpr (kPass == Pass::forward) {
    scan_forward(lanes, problem, route, sample, channel);
  } else {
    scan_backward(lanes, problem, route, sample, channel);
  }
}
