#pragma once

// A thread loads a tile of several packs at once, so that enough bytes are on their way to keep the
// memory busy.
#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

// A thread keeps to its channels, and goes down the rows of its task.
template <class T, bool kIsBackward>
LOCKSTEP_KERNEL void walk_gelu(const BiasGelu& p) {
  using Lanes = ThreadLanes<kPack>;
  constexpr int kTile = kIsBackward ? 4 : 8;
  const auto& a = p.arrays;
  const auto [task, channel] = ChannelsOfTask<kPack>(p.channels);
  if (task >= p.tasks) return;
  const auto bias = Span<float>(a.bias, 0).load(channel);
  const auto rows = static_cast<int>(smaller(p.rows_per_task, p.rows - (task * p.rows_per_task)));
  Lanes::V d_bias{};
  LOCKSTEP_KEEP_LOOP
  for (int row = 0; row < rows; row += kTile) {
    const int64_t first = (((task * p.rows_per_task) + row) * p.channels) + channel;
    Stored<T, kPack> x[kTile], d_y[kTile];
    LOCKSTEP_EACH(i, kTile) {
      x[i] = Span<T>(a.x, first, p.channels).load(i, row + i < rows);
      if (kIsBackward) d_y[i] = Span<T>(a.d_y, first, p.channels).load(i, row + i < rows);
    }
    start_loads();
    LOCKSTEP_EACH(i, kTile) {
      const WithSlope<Lanes> y = gelu<Lanes>(x[i].wide() + bias.wide());
      const Lanes::V result = kIsBackward ? d_y[i].wide() * y.slope : y.value;
      d_bias = d_bias + result;
      Span<T>(a.y, first, p.channels).store(i, result, row + i < rows);
    }
  }
  if (kIsBackward) Span<float>(a.d_bias, int64_t{task} * p.channels).store(channel, d_bias);
}

template <class T>
LOCKSTEP_GLOBAL(kBlock)
bias_gelu(const __grid_constant__ BiasGelu p) {
  walk_gelu<T, false>(p);
}

template <class T>
LOCKSTEP_GLOBAL(kBlock)
bias_gelu_backward(const __grid_constant__ BiasGelu p) {
  walk_gelu<T, true>(p);
}

inline Launch<BiasGelu> launch_for(const BiasGelu& p) {
  const auto kernel = with_type(p.arrays.x.type, [&](auto t) {
    using T = decltype(t);
    return p.arrays.d_y.data == nullptr ? &bias_gelu<T> : &bias_gelu_backward<T>;
  });
  return in_blocks(kernel, p.tasks * p.channels / kPack);
}

inline constexpr int kSwigluTile = 4;

// A block takes one stretch of the elements.
template <class T, bool kIsBackward>
LOCKSTEP_KERNEL void walk_swiglu(const Swiglu& p) {
  constexpr int kStride = kBlock * kPack;
  const auto& a = p.arrays;
  const int64_t first = (int64_t{blockIdx.x} * kSwigluTile * kStride) + (threadIdx.x * kPack);
  const auto left = static_cast<int>(smaller<int64_t>(p.rows - first, kSwigluTile * kStride));
  Stored<T, kPack> gate[kSwigluTile], up[kSwigluTile], d_y[kSwigluTile];
  LOCKSTEP_EACH(i, kSwigluTile) {
    const int at = i * kStride;
    gate[i] = Span<T>(a.gate, first).load(at, at < left);
    up[i] = Span<T>(a.up, first).load(at, at < left);
    if (kIsBackward) d_y[i] = Span<T>(a.d_y, first).load(at, at < left);
  }
  start_loads();
  LOCKSTEP_EACH(i, kSwigluTile) {
    const int at = i * kStride;
    const Gated<ThreadLanes<kPack>> gated(gate[i].wide(), up[i].wide());
    if constexpr (kIsBackward) {
      Span<T>(a.d_gate, first).store(at, gated.d_gate(d_y[i].wide()), at < left);
      Span<T>(a.d_up, first).store(at, gated.d_up(d_y[i].wide()), at < left);
    } else {
      Span<T>(a.y, first).store(at, gated.y(), at < left);
    }
  }
}

template <class T>
LOCKSTEP_GLOBAL(kBlock)
swiglu(const __grid_constant__ Swiglu p) {
  walk_swiglu<T, false>(p);
}

template <class T>
LOCKSTEP_GLOBAL(kBlock)
swiglu_backward(const __grid_constant__ Swiglu p) {
  walk_swiglu<T, true>(p);
}

inline Launch<Swiglu> launch_for(const Swiglu& p) {
  const auto kernel = with_type(p.arrays.gate.type, [&](auto t) {
    using T = decltype(t);
    return p.arrays.d_y.data == nullptr ? &swiglu<T> : &swiglu_backward<T>;
  });
  return in_blocks(kernel, divide_up(p.rows, kSwigluTile * kPack));
}

inline constexpr int kRopeTile = 4;

// A thread turns the same channels of several heads of one token, which share their angles.
template <class T, class Angle>
LOCKSTEP_GLOBAL(kBlock)
rope(const __grid_constant__ Rope p) {
  using Lanes = ThreadLanes<kPack>;
  const auto& a = p.arrays;
  const int half = p.channels / 2;
  const auto heads = static_cast<unsigned>(p.heads);
  const unsigned tiles = (heads + kRopeTile - 1) / kRopeTile;
  const auto [tile, channel] = ChannelsOfTask<kPack>(half);
  const unsigned token = tile / tiles;
  const unsigned head = tile % tiles * kRopeTile;
  const int64_t row = (token * p.heads) + head;
  if (row >= p.rows) return;

  const int64_t angles = (int64_t{token % static_cast<unsigned>(p.positions)} * half) + channel;
  const auto cos = Span<Angle>(a.cos, angles).load(0);
  const auto sin = Span<Angle>(a.sin, angles).load(0);
  const Span<T> x(a.x, (row * p.channels) + channel, half),
      y(a.y, (row * p.channels) + channel, half);
  Stored<T, kPack> halves[2 * kRopeTile];
  LOCKSTEP_EACH(i, 2 * kRopeTile) halves[i] = x.load(i, head + (i / 2) < heads);
  start_loads();
  LOCKSTEP_EACH(i, kRopeTile) {
    Lanes::V first = halves[2 * i].wide(), second = halves[(2 * i) + 1].wide();
    rotate<Lanes>(first, second, cos.wide(), sin.wide() * Lanes::splat(p.direction));
    y.store(2 * i, first, head + i < heads);
    y.store((2 * i) + 1, second, head + i < heads);
  }
}

// The angles have the dtype of x, or fp32.
inline Launch<Rope> launch_for(const Rope& p) {
  const auto kernel = with_type(p.arrays.x.type, [&](auto t) {
    using T = decltype(t);
    return p.arrays.cos.type == Type::fp32 ? &rope<T, float> : &rope<T, T>;
  });
  return in_blocks(kernel,
                   p.rows / p.heads * divide_up(p.heads, kRopeTile) * (p.channels / 2 / kPack));
}

}  // namespace lockstep::models::kernels
