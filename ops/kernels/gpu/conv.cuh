#pragma once

// A thread keeps its channels' weights in registers, and goes down a strip of the maps. For each
// row of the strip it loads all the pixels around it at once. Two thirds of those it has just had,
// so they come from the L1 cache.
#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

template <class T, int kSize>
class Strip {
  using Lanes = ThreadLanes<kSize>;
  using V = typename Lanes::V;

 public:
  LOCKSTEP_KERNEL Strip(const ConvProblem& p, ChannelsOfTask<kSize> place)
      : p_(p), channel_(place.channel) {
    const unsigned strips = (p.width + kStrip - 1) / kStrip;
    left_ = static_cast<int>(place.task % strips) * kStrip;
    row_ = static_cast<int>(place.task / strips * p.rows_per_task);
    end_ = static_cast<int>(smaller(row_ + p.rows_per_task, p.rows));
    y_ = row_ % p.height;
  }

  LOCKSTEP_KERNEL bool is_done() const { return row_ >= end_; }
  LOCKSTEP_KERNEL void go_down() {
    ++row_;
    y_ = y_ + 1 == p_.height ? 0 : y_ + 1;
  }

  /// Whether the map has that pixel of the strip.
  LOCKSTEP_KERNEL bool has(int x) const {
    return static_cast<unsigned>(left_ + x) < static_cast<unsigned>(p_.width);
  }
  /// An array from this row of the strip on.
  LOCKSTEP_KERNEL Span<T, kSize> in(const Array& map, int64_t stride) const {
    return {map, (((int64_t{row_} * p_.width) + left_) * stride) + channel_,
            static_cast<int>(stride)};
  }

  // The weights are [channels, 9], so nine packs hold those of this thread's channels.
  LOCKSTEP_KERNEL void load_weights(const Array& weight, const Array& bias, bool flipped) {
    const Span<float, kSize> own(weight, 9 * channel_);
    V packs[9];
    LOCKSTEP_EACH(i, 9) packs[i] = own.load(i * kSize).wide();
    bias_ = Span<float, kSize>(bias, channel_).load(0, bias.data != nullptr).wide();
    const auto nth = [&](int n) { return packs[n / kSize].values[n % kSize]; };
    LOCKSTEP_EACH(tap, 9) {
      LOCKSTEP_EACH(c, kSize)
        weights_[tap].values[c] = flipped ? nth((9 * c) + 8 - tap) : nth((9 * c) + tap);
    }
  }

  LOCKSTEP_KERNEL void load_window(const Array& map) {
    LOCKSTEP_EACH(row, 3) {
      const bool in_height = row == 1 || (row == 0 ? y_ > 0 : y_ + 1 < p_.height);
      const Span<T, kSize> pixels = in(map, p_.x_stride);
      LOCKSTEP_EACH(x, kStrip + 2)
        window_[row][x] = pixels.load(((row - 1) * p_.width) + x - 1, in_height && has(x - 1));
    }
    start_loads();
  }

  LOCKSTEP_KERNEL V around(int x, int tap) const { return window_[tap / 3][x + (tap % 3)].wide(); }

  LOCKSTEP_KERNEL V convolve(int x) const {
    V sum = bias_;
    LOCKSTEP_EACH(tap, 9) sum = Lanes::fma(around(x, tap), weights_[tap], sum);
    return sum;
  }

 private:
  const ConvProblem& p_;
  int channel_, left_, row_, end_, y_;
  V weights_[9], bias_;
  Stored<T, kSize> window_[3][kStrip + 2];
};

// The channels of a thread. Backward also holds the weights' gradients.
template <class T>
inline constexpr int kConvForwardChannels = 8 / sizeof(T);
template <class T>
inline constexpr int kConvBackwardChannels = 4 / sizeof(T);

template <class T>
LOCKSTEP_GLOBAL(kBlock)
conv_silu(const __grid_constant__ ConvForward p) {
  constexpr int kSize = kConvForwardChannels<T>;
  const auto& a = p.arrays;
  const ChannelsOfTask<kSize> place(p.channels);
  if (place.task >= p.tasks) return;
  Strip<T, kSize> strip(p, place);
  strip.load_weights(a.weight, a.bias, p.is_transposed);
  LOCKSTEP_KEEP_LOOP
  for (; !strip.is_done(); strip.go_down()) {
    strip.load_window(a.x);
    LOCKSTEP_EACH(x, kStrip) {
      const Pack<kSize> sum = strip.convolve(x);
      strip.in(a.y, p.channels)
          .store(x, p.is_transposed ? sum : silu<ThreadLanes<kSize>>(sum).value, strip.has(x));
    }
  }
}

template <class T>
LOCKSTEP_GLOBAL(kBlock)
conv_silu_backward(const __grid_constant__ ConvBackward p) {
  constexpr int kSize = kConvBackwardChannels<T>;
  using Lanes = ThreadLanes<kSize>;
  const auto& a = p.arrays;
  const ChannelsOfTask<kSize> place(p.channels);
  if (place.task >= p.tasks) return;
  Strip<T, kSize> strip(p, place);
  strip.load_weights(a.weight, a.bias, false);
  typename Lanes::V d_weights[9] = {}, d_bias{};
  LOCKSTEP_KEEP_LOOP
  for (; !strip.is_done(); strip.go_down()) {
    Stored<T, kSize> d_y[kStrip];
    LOCKSTEP_EACH(x, kStrip) d_y[x] = strip.in(a.d_y, p.channels).load(x, strip.has(x));
    strip.load_window(a.x);
    LOCKSTEP_EACH(x, kStrip) {
      const typename Lanes::V d_conv = d_y[x].wide() * silu<Lanes>(strip.convolve(x)).slope;
      strip.in(a.d_conv, p.channels).store(x, d_conv, strip.has(x));
      d_bias = d_bias + d_conv;
      LOCKSTEP_EACH(tap, 9)
        d_weights[tap] = Lanes::fma(d_conv, strip.around(x, tap), d_weights[tap]);
    }
  }

  const Span<float, kSize> parts(a.d_parameters, int64_t{place.task} * 10 * p.channels);
  LOCKSTEP_EACH(i, 9) {
    typename Lanes::V pack;
    LOCKSTEP_EACH(c, kSize)
      pack.values[c] = d_weights[((i * kSize) + c) % 9].values[((i * kSize) + c) / 9];
    parts.store((9 * place.channel) + (i * kSize), pack);
  }
  parts.store((9 * p.channels) + place.channel, d_bias);
}

inline Launch<ConvForward> launch_for(const ConvForward& p) {
  return with_type(p.arrays.x.type, [&](auto t) {
    using T = decltype(t);
    return in_blocks(&conv_silu<T>, p.tasks * p.channels / kConvForwardChannels<T>);
  });
}

inline Launch<ConvBackward> launch_for(const ConvBackward& p) {
  return with_type(p.arrays.x.type, [&](auto t) {
    using T = decltype(t);
    return in_blocks(&conv_silu_backward<T>, p.tasks * p.channels / kConvBackwardChannels<T>);
  });
}

}  // namespace lockstep::models::kernels
