// The arithmetic of the kernels, for the CPU and the GPU alike. This file has no include guard,
// because Highway compiles it once for each instruction set.
//
// A `Lanes` has a type `V` of neighbouring channels, which is a CPU's vector or some registers of a
// GPU's thread, and the functions on it that are used here.

template <class T>
LOCKSTEP_KERNEL T smaller(T first, T second) {
  return first < second ? first : second;
}

// Gives each element of a row its factor, by a hash of its column. The row's key is a number of
// SplitMix64, and each half of it goes into one round of MurmurHash3's 32-bit finaliser.
class RowMask {
 public:
  LOCKSTEP_KERNEL RowMask(const Dropout& p, uint64_t seed) : dropped_(p.dropped), scale_(p.scale) {
    key_ = seed + ((p.number + 1) * 0x9e3779b97f4a7c15U);
    key_ = (key_ ^ (key_ >> 30)) * 0xbf58476d1ce4e5b9U;
    key_ = (key_ ^ (key_ >> 27)) * 0x94d049bb133111ebU;
    key_ ^= key_ >> 31;
  }

  LOCKSTEP_KERNEL float operator()(uint32_t column) const {
    const uint32_t first = scramble(column + static_cast<uint32_t>(key_));
    return scramble(first ^ static_cast<uint32_t>(key_ >> 32)) >> 1 < dropped_ ? 0 : scale_;
  }

 private:
  static LOCKSTEP_KERNEL uint32_t scramble(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  }

  uint64_t key_;
  uint32_t dropped_;
  float scale_;
};

template <class Lanes>
struct WithSlope {
  typename Lanes::V value;
  typename Lanes::V slope;
};

template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> silu(typename Lanes::V x) {
  const auto one = Lanes::splat(1);
  const auto sigmoid = Lanes::divide(one, one + Lanes::exp(x * Lanes::splat(-1)));
  const auto value = x * sigmoid;
  return {value, Lanes::fma(value, one - sigmoid, sigmoid)};
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> gelu(typename Lanes::V x) {
  const auto one = Lanes::splat(1);
  const auto t = Lanes::divide(one, Lanes::fma(Lanes::abs(x), Lanes::splat(0.231641888F), one));
  const auto bell = Lanes::exp(x * x * Lanes::splat(-0.5F));
  auto series = Lanes::fma(Lanes::splat(0.530702714F), t, Lanes::splat(-0.726576013F));
  series = Lanes::fma(series, t, Lanes::splat(0.710706870F));
  series = Lanes::fma(series, t, Lanes::splat(-0.142248368F));
  const auto tail = Lanes::fma(series, t, Lanes::splat(0.127414796F)) * (t * bell);
  const auto below = Lanes::if_negative(x, tail, one - tail);
  return {x * below, Lanes::fma(x * bell, Lanes::splat(0.398942280F), below)};
}

// The first half of softplus. A CPU is faster if it takes that of many values before the second.
template <class Lanes>
LOCKSTEP_KERNEL typename Lanes::V exp_of_minus_size(typename Lanes::V x) {
  return Lanes::exp(Lanes::abs(x) * Lanes::splat(-1));
}

// `small` is exp(-|x|). log(1 + s) is 2 atanh(s / (2 + s)), whose series is short for s up to 1,
// and needs no branch.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> softplus(typename Lanes::V x, typename Lanes::V small) {
  const auto one = Lanes::splat(1);
  const auto z = Lanes::divide(small, Lanes::splat(2) + small);
  const auto square = z * z;
  auto series = Lanes::splat(2.0F / 13);
  LOCKSTEP_UNROLL
  for (int odd = 11; odd > 0; odd -= 2)
    series = Lanes::fma(series, square, Lanes::splat(2.0F / odd));
  return {Lanes::fma(series, z, Lanes::max(x, Lanes::splat(0))),
          Lanes::divide(Lanes::if_negative(x, small, one), one + small)};
}

// y = silu(gate) · up
template <class Lanes>
struct Gated {
  using V = typename Lanes::V;

  LOCKSTEP_KERNEL Gated(V gate, V up) : gate(silu<Lanes>(gate)), up(up) {}

  LOCKSTEP_KERNEL V y() const { return gate.value * up; }
  LOCKSTEP_KERNEL V d_gate(V d_y) const { return d_y * up * gate.slope; }
  LOCKSTEP_KERNEL V d_up(V d_y) const { return d_y * gate.value; }

  WithSlope<Lanes> gate;
  V up;
};

template <class Lanes>
LOCKSTEP_KERNEL void rotate(typename Lanes::V& first, typename Lanes::V& second,
                            typename Lanes::V cos, typename Lanes::V sin) {
  const auto turned = (first * cos) - (second * sin);
  second = Lanes::fma(second, cos, first * sin);
  first = turned;
}

LOCKSTEP_KERNEL float inverse_deviation(const NormProblem& p, float sum_of_squares) {
  return 1 / sqrtf((sum_of_squares / p.channels) + p.eps);
}

template <class Lanes>
LOCKSTEP_KERNEL typename Lanes::V normalize(typename Lanes::V x, float mean, float inverse) {
  return (x - Lanes::splat(mean)) * Lanes::splat(inverse);
}

// Adds the norm's part to `d_sum`. Here `d_normalized` is the gradient before the weight, and the
// row's sums are those of that gradient and of its product with `normalized`.
template <class Lanes>
struct NormGradient {
  using V = typename Lanes::V;

  LOCKSTEP_KERNEL NormGradient(const NormProblem& p, float sum, float sum_of_products,
                               float inverse)
      : mean(Lanes::splat(p.centres ? sum / p.channels : 0)),
        projection(Lanes::splat(sum_of_products / p.channels)),
        inverse(Lanes::splat(inverse)) {}

  LOCKSTEP_KERNEL V added_to(V d_sum, V normalized, V d_normalized) const {
    return Lanes::fma(d_normalized - Lanes::fma(normalized, projection, mean), inverse, d_sum);
  }

  V mean, projection, inverse;
};

// One state of the scan. With the step size d and the input d·u, a step is
// h = exp(d·rate)·h + input·B, and adds h·C to y.
template <class Lanes>
struct ScanState {
  using V = typename Lanes::V;

  static LOCKSTEP_KERNEL V rate_of(const Scan& p, V stored) {
    return p.has_logs ? Lanes::splat(0) - Lanes::exp(stored) : stored;
  }
  // The gradient of what `rate_of` was given.
  LOCKSTEP_KERNEL V d_stored(const Scan& p, V d_rate) const {
    return p.has_logs ? d_rate * rate : d_rate;
  }

  LOCKSTEP_KERNEL V decay(V d) const { return Lanes::exp_of_product(rate, d); }

  LOCKSTEP_KERNEL void step(V d, V input, float B) {
    h = Lanes::fma(decay(d), h, input * Lanes::splat(B));
  }
  // The same in two parts, for backward. It returns what the step kept of the earlier state.
  LOCKSTEP_KERNEL V step_and_keep(V decay, V input, float B) {
    const V kept = decay * h;
    h = Lanes::fma(input, Lanes::splat(B), kept);
    return kept;
  }
  LOCKSTEP_KERNEL V added_to(V y, float C) const { return Lanes::fma(h, Lanes::splat(C), y); }

  V rate, h;
};

// What a step's gradients come to over all states: that of d·u, and that of d through the decay.
template <class Lanes>
struct StepGradient {
  using V = typename Lanes::V;

  LOCKSTEP_KERNEL V d_delta(V u, V slope) const { return Lanes::fma(d_input, u, d_size) * slope; }
  LOCKSTEP_KERNEL V d_u(V d, V d_y, V skip) const { return Lanes::fma(d_input, d, d_y * skip); }

  V d_input, d_size;
};

// Goes back over the steps of one state. Each takes `enter`, then `differentiate` unless only `d_h`
// is wanted, and then `leave`.
template <class Lanes>
struct StateGradient {
  using V = typename Lanes::V;

  LOCKSTEP_KERNEL void enter(V d_y, float C) { d_h = Lanes::fma(d_y, Lanes::splat(C), d_h); }
  // Returns these channels' terms of B's gradient.
  LOCKSTEP_KERNEL V differentiate(StepGradient<Lanes>& step, V rate, V d, V input, V kept,
                                  float B) {
    const V d_exponent = d_h * kept;
    step.d_input = Lanes::fma(d_h, Lanes::splat(B), step.d_input);
    step.d_size = Lanes::fma(d_exponent, rate, step.d_size);
    d_rate = Lanes::fma(d_exponent, d, d_rate);
    return d_h * input;
  }
  LOCKSTEP_KERNEL void leave(V decay) { d_h = d_h * decay; }

  V d_h, d_rate;
};

// The order in which a route visits the pixels. The odd routes go by columns, and the last two
// backwards. The arithmetic is unsigned, so a step off either end of the map gives a large number.
struct Route {
  LOCKSTEP_KERNEL Route(const Scan& p, int route) : pixels(p.height * p.width) {
    const bool by_columns = (route & 1) != 0;
    line = by_columns ? p.height : pixels;
    first = route < 2 ? 0 : pixels - 1;
    across = route < 2 ? 1 : -1;
    along = across * (by_columns ? p.width : 1);
    to_next_line = along - (across * (pixels - 1));
  }

  LOCKSTEP_KERNEL unsigned pixel_of(unsigned step) const {
    return first + (step % line * along) + (step / line * across);
  }
  LOCKSTEP_KERNEL unsigned after(unsigned pixel) const {
    return pixel + along < pixels ? pixel + along : pixel + to_next_line;
  }

  unsigned pixels, line, first, across, along, to_next_line;
};

// The place of one chunk of a scan's task, and where it starts in each kind of array, before its
// channel is added.
struct ScanTask {
  LOCKSTEP_KERNEL ScanTask(const Scan& p, int task, int chunk) {
    const int run = task % p.runs;
    group = p.first_route + (task / p.runs % p.routes);
    route = p.is_crossed ? group : 0;
    const int64_t sample = task / p.runs / p.routes;
    first_channel = run * p.channels_per_task;
    last_channel = smaller(first_channel + p.channels_per_task, p.channels);
    first_segment = chunk * p.segments_per_chunk;
    last_segment = smaller(first_segment + p.segments_per_chunk, p.segments) - 1;

    const int64_t pixels = p.height * p.width;
    const int64_t row = (group * int64_t{p.batch}) + sample;
    map = (p.is_crossed ? sample : row) * pixels * p.channels;
    delta = row * pixels * p.channels;
    states = (group * p.route_stride) + (sample * pixels * p.pixel_stride);
    saved = row * (p.segments - 1) * p.states * p.channels;
    ends = ((row * p.chunks) + chunk) * (p.states + 1) * p.channels;
    d_states = ((int64_t{run} * p.groups * p.batch) + row) * pixels * 2 * p.states;
    d_parameters =
        ((((sample * p.chunks) + chunk) * (p.states + 2) * p.groups) + group) * p.channels;
  }

  int group, route, first_channel, last_channel, first_segment, last_segment;
  int64_t map, delta, states, saved, ends, d_states, d_parameters;
};
