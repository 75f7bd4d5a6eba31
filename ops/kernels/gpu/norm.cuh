#pragma once

// A row stays in the registers of the threads that share it, so memory is read once. They are a
// part of a warp for a narrow row, and a block for a wide one.
//
// The kernels are compiled for three types: `S` of the residual stream, `T` of the branch, the gate
// and the result, and `W` of the parameters.
#include <lockstep/ops/kernels/gpu/row_threads.cuh>

namespace lockstep::models::kernels {

// Drop path's factor for a row's branch.
class KeepFactor {
 public:
  LOCKSTEP_KERNEL KeepFactor(const NormProblem& p, const Array& keep, unsigned row, bool is_on)
      : scale_(p.keep_scale), exists_(keep.data != nullptr) {
    kept_ = Span<float, 1>(keep, 0).load(row / static_cast<unsigned>(p.rows_per_sample),
                                         is_on && exists_);
  }

  LOCKSTEP_KERNEL float value() const { return exists_ ? kept_.wide().values[0] * scale_ : 1; }

 private:
  Stored<float, 1> kept_;
  float scale_;
  bool exists_;
};

template <class S, class T, class W>
LOCKSTEP_GLOBAL(kMostRowThreads)
add_norm(const __grid_constant__ NormForward p) {
  using Lanes = ThreadLanes<kPack>;
  using V = Lanes::V;
  constexpr int kPacks = kNormForwardPacks;
  const auto& a = p.arrays;
  const unsigned row = RowThreads::task();
  const int64_t first = int64_t{row} * p.channels;
  const int width = row < p.rows ? p.channels : 0;
  const Span<T> branches(a.branch, first), gates(a.gate, row * p.gate_stride);
  const Span<W> weights(a.weight, 0), biases(a.bias, 0);

  const KeepFactor keep(p, a.keep, row, width > 0);
  Stored<S, kPack> x[kPacks];
  Stored<T, kPack> branch[kPacks], gate[kPacks];
  Stored<W, kPack> weight[kPacks], bias[kPacks];
  LOCKSTEP_EACH(i, kPacks) {
    const int c = RowThreads::channel(i);
    x[i] = Span<S>(a.x, first).load(c, c < width);
    branch[i] = branches.load(c, c < width && branches.exists());
    gate[i] = gates.load(c, c < width && gates.exists());
    weight[i] = weights.load(c, c < width && weights.exists());
    bias[i] = biases.load(c, c < width && biases.exists());
  }
  start_loads();

  V sum[kPacks], total{};
  LOCKSTEP_EACH(i, kPacks) {
    const int c = RowThreads::channel(i);
    sum[i] = Lanes::fma(Lanes::splat(keep.value()), branch[i].wide(), x[i].wide());
    Span<S>(a.sum, first).store(c, sum[i], c < width && branches.exists());
    // Backward will see the sum as it was rounded.
    sum[i] = Stored<S, kPack>::from(sum[i]).wide();
    total = total + sum[i];
  }
  if (!weights.exists()) return;

  RowThreads threads;
  const float mean = p.centres ? threads.sum<1>({Lanes::sum(total)}).values[0] / p.channels : 0;
  V squares{};
  LOCKSTEP_EACH(i, kPacks) {
    const V centred = sum[i] - Lanes::splat(RowThreads::channel(i) < width ? mean : 0);
    squares = Lanes::fma(centred, centred, squares);
  }
  const float inverse = inverse_deviation(p, threads.sum<1>({Lanes::sum(squares)}).values[0]);
  Span<float, 2>(a.statistics, 0, 2)
      .store(row, {mean, inverse}, RowThreads::channel(0) == 0 && width > 0);
  LOCKSTEP_EACH(i, kPacks) {
    const int c = RowThreads::channel(i);
    V y = Lanes::fma(normalize<Lanes>(sum[i], mean, inverse), weight[i].wide(), bias[i].wide());
    if (gates.exists()) y = Gated<Lanes>(gate[i].wide(), y).y();
    Span<T>(a.normed, first).store(c, y, c < width);
  }
}

template <class S, class T, class W>
LOCKSTEP_GLOBAL(kMostRowThreads)
add_norm_backward(const __grid_constant__ NormBackward p) {
  using Lanes = ThreadLanes<kPack>;
  using V = Lanes::V;
  constexpr int kPacks = kNormBackwardPacks;
  const auto& a = p.arrays;
  const bool normalizes = a.d_normed.data != nullptr;
  const bool is_gated = normalizes && a.gate.data != nullptr;
  const unsigned task = RowThreads::task();
  RowThreads threads;

  V weight[kPacks], bias[kPacks], d_weight[kPacks] = {}, d_bias[kPacks] = {};
  LOCKSTEP_EACH(i, kPacks) {
    const int c = RowThreads::channel(i);
    weight[i] = Span<W>(a.weight, 0).load(c, c < p.channels && normalizes).wide();
    bias[i] = Span<W>(a.bias, 0).load(c, c < p.channels && a.bias.data != nullptr).wide();
  }

  const auto rows_per_task = static_cast<unsigned>(p.rows_per_task);
  LOCKSTEP_KEEP_LOOP
  for (unsigned done = 0; done < rows_per_task; ++done) {
    const unsigned row = (task * rows_per_task) + done;
    const int64_t first = int64_t{row} * p.channels;
    const int width = row < p.rows ? p.channels : 0;

    const KeepFactor keep(p, a.keep, row, width > 0);
    const auto statistics = Span<float, 2>(a.statistics, 0, 2).load(row, width > 0 && normalizes);
    Stored<S, kPack> sum[kPacks], d_sum[kPacks];
    Stored<T, kPack> d_normed[kPacks], gate[kPacks];
    LOCKSTEP_EACH(i, kPacks) {
      const int c = RowThreads::channel(i);
      sum[i] = Span<S>(a.sum, first).load(c, c < width && normalizes);
      d_normed[i] = Span<T>(a.d_normed, first).load(c, c < width && normalizes);
      gate[i] = Span<T>(a.gate, row * p.gate_stride).load(c, c < width && is_gated);
      d_sum[i] = Span<S>(a.d_sum, first).load(c, c < width && a.d_sum.data != nullptr);
    }
    start_loads();

    const float mean = statistics.wide().values[0];
    const float inverse = statistics.wide().values[1];
    V normalized[kPacks], d_normalized[kPacks], total{}, products{};
    LOCKSTEP_EACH(i, kPacks) {
      const int c = RowThreads::channel(i);
      normalized[i] = normalize<Lanes>(sum[i].wide(), mean, inverse);
      V d_affine = d_normed[i].wide();
      if (is_gated) {
        const Gated<Lanes> gated(gate[i].wide(), Lanes::fma(normalized[i], weight[i], bias[i]));
        Span<T>(a.d_gate, first).store(c, gated.d_gate(d_affine), c < width);
        d_affine = gated.d_up(d_affine);
      }
      d_weight[i] = Lanes::fma(d_affine, normalized[i], d_weight[i]);
      d_bias[i] = d_bias[i] + d_affine;
      d_normalized[i] = d_affine * weight[i];
      total = total + d_normalized[i];
      products = Lanes::fma(d_normalized[i], normalized[i], products);
    }

    Pack<2> sums{Lanes::sum(total), Lanes::sum(products)};
    if (normalizes) sums = threads.sum(sums);
    const NormGradient<Lanes> gradient(p, sums.values[0], sums.values[1], inverse);
    LOCKSTEP_EACH(i, kPacks) {
      const int c = RowThreads::channel(i);
      const V d_x = gradient.added_to(d_sum[i].wide(), normalized[i], d_normalized[i]);
      Span<S>(a.d_x, first).store(c, d_x, c < width && normalizes);
      Span<T>(a.d_branch, first)
          .store(c, d_x * Lanes::splat(keep.value()), c < width && a.d_branch.data != nullptr);
    }
  }

  const Span<float> parts(a.d_parameters, 2 * int64_t{task} * p.channels);
  if (!parts.exists() || task >= p.tasks) return;
  LOCKSTEP_EACH(i, kPacks) {
    const int c = RowThreads::channel(i);
    parts.store(c, d_weight[i], c < p.channels);
    parts.store(p.channels + c, d_bias[i], c < p.channels);
  }
}

// Parameters are in fp32 unless everything is in bf16, and the two 16-bit types do not mix.
template <class P, class Choose>
Launch<P> launch_norm(const P& p, int packs, const Choose& choose) {
  const auto kernel =
      p.arrays.weight.type == Type::bf16
          ? choose(Bf16{}, Bf16{}, Bf16{})
          : with_type(p.stream_type, [&](auto stream) {
              if constexpr (std::is_same_v<decltype(stream), float>) {
                return with_type(p.branch_type, [&](auto t) { return choose(stream, t, float{}); });
              } else {
                return p.branch_type == Type::fp32 ? choose(stream, float{}, float{})
                                                   : choose(stream, stream, float{});
              }
            });
  const int threads = threads_per_row(p.channels, packs);
  const int tasks_per_block = threads > kWarp ? 1 : kBlock / threads;
  return {kernel, dim3(static_cast<unsigned>(divide_up(p.tasks, tasks_per_block))),
          dim3(threads, tasks_per_block)};
}

inline Launch<NormForward> launch_for(const NormForward& p) {
  return launch_norm(p, kNormForwardPacks, [](auto s, auto t, auto w) {
    return &add_norm<decltype(s), decltype(t), decltype(w)>;
  });
}

inline Launch<NormBackward> launch_for(const NormBackward& p) {
  return launch_norm(p, kNormBackwardPacks, [](auto s, auto t, auto w) {
    return &add_norm_backward<decltype(s), decltype(t), decltype(w)>;
  });
}

}  // namespace lockstep::models::kernels
