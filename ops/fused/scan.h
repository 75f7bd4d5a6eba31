#pragma once

#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/problems.h>
#include <lockstep/ops/scan.h>

namespace lockstep::models::detail {

/// How a scan is cut into tasks.
struct ScanPlan {
  /// Each route is cut into at most so many. A CPU takes only 1.
  int64_t chunks = 1;
  /// A GPU takes only 32.
  int64_t channels_per_task = kernels::kWarp;
  /// Whether a GPU runs the four routes at once, so that they add up in an order that varies.
  bool routes_at_once = false;
};

/// For a map of [batch, H, W, E]. It depends on the sizes, the CPU's threads, and whether
/// deterministic algorithms are asked for.
ScanPlan plan_scan(at::IntArrayRef shape, int64_t states, c10::Device device);

/// The kernels' inputs, in the layouts of `kernels::Scan`. B and C have the same strides.
struct ScanInputs {
  at::Tensor u, delta, A, B, C, D, bias;
  bool has_logs = false;
};

struct ScanOutputs {
  at::Tensor y;
  at::Tensor saved;
};

struct ScanGradients {
  /// In fp32.
  at::Tensor u;
  at::Tensor delta;
  /// [runs, 4, batch · L, 2N], to be summed over the runs: those of B and of C.
  at::Tensor states;
  /// [4E, N], [4E] and [4E].
  at::Tensor A, D, bias;
};

ScanOutputs scan_forward(const ScanInputs& inputs, const ScanPlan& plan);
ScanGradients scan_backward(const ScanInputs& inputs, const at::Tensor& saved,
                            const at::Tensor& d_y, const ScanPlan& plan);

/// The kernels alone. `u` and `delta` have one dtype, and on a GPU there are whole packs of
/// channels and at most 16 states. A plan replaces the usual one. With `has_logs`, A holds the
/// logarithms of −A.
at::Tensor fused_scan(const CrossScan& inputs, const std::optional<ScanPlan>& plan = {},
                      bool has_logs = false);

/// The kernels under that plan against the reference, on a small map.
Trial scan_trial(TrialValues& random, at::ScalarType dtype, int64_t states, const ScanPlan& plan,
                 bool has_logs);

/// The check at first use, of the kernels for that dtype and state, with chunks and without.
void check_scan(c10::Device device, at::ScalarType dtype, int64_t states, bool has_logs);

}  // namespace lockstep::models::detail
