// How many pixels ahead a CPU asks for memory.
constexpr int kAhead = 12;

// The 3 × 3 values around a pixel. Moving on to the next pixel takes three loads.
template <class Lanes>
struct Window {
  LOCKSTEP_KERNEL Window(const ConvProblem& p, const Array& map, int64_t pixel, int channel,
                         int count)
      : p(p),
        map(map),
        pixel(pixel),
        channel(channel),
        count(count),
        x(static_cast<int>(pixel % p.width)),
        y(static_cast<int>(pixel / p.width % p.height)) {
    load_column(0);
    load_column(1);
  }

  LOCKSTEP_KERNEL void load_column(int column) {
    const bool in_width = x + column > 0 && x + column <= p.width;
    for (int row = 0; row < 3; ++row) {
      const int64_t at = ((pixel + ((row - 1) * p.width) + column - 1) * p.x_stride) + channel;
      const bool inside = in_width && y + row > 0 && y + row <= p.height;
      values[(3 * row) + column] = inside ? Lanes::load(map, at, count) : Lanes::splat(0);
    }
  }

  LOCKSTEP_KERNEL typename Lanes::V convolve(const typename Lanes::V (&weights)[9],
                                             typename Lanes::V sum) {
    Lanes::prefetch(map, ((pixel + p.width + kAhead) * p.x_stride) + channel);
    load_column(2);
    for (int tap = 0; tap < 9; ++tap) sum = Lanes::fma(values[tap], weights[tap], sum);
    return sum;
  }

  LOCKSTEP_KERNEL void advance() {
    ++pixel;
    if (++x == p.width) {
      x = 0;
      y = y + 1 == p.height ? 0 : y + 1;
    }
    for (int row = 0; row < 9; row += 3) {
      values[row] = x == 0 ? Lanes::splat(0) : values[row + 1];
      values[row + 1] = values[row + 2];
    }
    if (x == 0 && pixel < p.rows) load_column(1);
  }

  const ConvProblem& p;
  const Array& map;
  int64_t pixel;
  int channel, count, x, y;
  typename Lanes::V values[9];
};

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const ConvForward& p, int64_t task) {
  using V = typename Lanes::V;
  const auto& a = p.arrays;
  const Rows rows(p, task);
  for (int c = 0; c < p.channels; c += Lanes::kWidth) {
    const int count = p.channels - c;
    V weights[9];
    for (int tap = 0; tap < 9; ++tap)
      weights[tap] =
          Lanes::gather(floats(a.weight) + (9 * c) + (p.is_transposed ? 8 - tap : tap), 9, count);
    const V bias = a.bias.data != nullptr ? Lanes::load(a.bias, c, count) : Lanes::splat(0);
    for (Window<Lanes> window(p, a.x, rows.begin, c, count); window.pixel < rows.end;
         window.advance()) {
      Lanes::prefetch(a.y, ((window.pixel + kAhead) * p.channels) + c);
      const V sum = window.convolve(weights, bias);
      Lanes::store(a.y, (window.pixel * p.channels) + c, count,
                   p.is_transposed ? sum : silu<Lanes>(sum).value);
    }
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const ConvBackward& p, int64_t task) {
  using V = typename Lanes::V;
  const auto& a = p.arrays;
  const Rows rows(p, task);
  const int64_t own = task * 10 * p.channels;
  for (int c = 0; c < p.channels; c += Lanes::kWidth) {
    const int count = p.channels - c;
    V weights[9], d_weights[9];
    for (int tap = 0; tap < 9; ++tap) {
      weights[tap] = Lanes::gather(floats(a.weight) + (9 * c) + tap, 9, count);
      d_weights[tap] = Lanes::splat(0);
    }
    const V bias = a.bias.data != nullptr ? Lanes::load(a.bias, c, count) : Lanes::splat(0);
    V d_bias = Lanes::splat(0);
    for (Window<Lanes> window(p, a.x, rows.begin, c, count); window.pixel < rows.end;
         window.advance()) {
      const int64_t at = (window.pixel * p.channels) + c;
      Lanes::prefetch(a.d_y, at + (kAhead * p.channels));
      Lanes::prefetch(a.d_conv, at + (kAhead * p.channels));
      const V d_conv =
          Lanes::load(a.d_y, at, count) * silu<Lanes>(window.convolve(weights, bias)).slope;
      Lanes::store(a.d_conv, at, count, d_conv);
      d_bias = d_bias + d_conv;
      for (int tap = 0; tap < 9; ++tap)
        d_weights[tap] = Lanes::fma(d_conv, window.values[tap], d_weights[tap]);
    }
    for (int tap = 0; tap < 9; ++tap)
      Lanes::scatter(floats(a.d_parameters) + own + (9 * c) + tap, 9, count, d_weights[tap]);
    Lanes::store(a.d_parameters, own + (9 * p.channels) + c, count, d_bias);
  }
}
