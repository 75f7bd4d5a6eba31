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

/// The scan saves its state once in so many steps.
int steps_of_segment(int64_t states, c10::Device device);

/// For a `u` of that shape. It depends on the sizes, the CPU's threads, and whether
/// deterministic algorithms are asked for.
ScanPlan plan_scan(at::IntArrayRef shape, int64_t states, c10::Device device);

/// The kernels' inputs, in the layouts of `kernels::Scan`. B and C have the same strides. The scan
/// is crossed if `u` is [batch, H, W, E], and has groups if that is [G, batch, H, W, E].
struct ScanInputs {
  at::Tensor u, delta, A, B, C, D, bias;
  bool has_logs = false;
  bool has_softplus = true;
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
  /// [N + 2, 4E].
  at::Tensor parameters;

  at::Tensor of_rates() const { return parameters.slice(0, 0, -2).t(); }
  at::Tensor of_skip() const { return parameters[-2]; }
  at::Tensor of_bias() const { return parameters[-1]; }
};

/// If `room` is given, the states are saved at the start of that flat tensor.
ScanOutputs scan_forward(const ScanInputs& inputs, const ScanPlan& plan,
                         const at::Tensor& room = {});
ScanGradients scan_backward(const ScanInputs& inputs, const at::Tensor& saved,
                            const at::Tensor& d_y, const ScanPlan& plan);

/// Which of the kernels' branches a scan takes.
struct ScanVariant {
  bool is_crossed = true;
  /// Whether A holds the logarithms of −A.
  bool has_logs = false;
  bool has_softplus = true;
};

/// The kernels as an operator, which autograd and `torch.compile` can follow. `u` and `delta` have
/// one dtype, and on a GPU there are whole packs of channels and at most 16 states. A plan replaces
/// the usual one. It returns y, and the last states as [G, batch, E, N] if they are asked for.
std::pair<at::Tensor, at::Tensor> fused_scan(const CrossScan& inputs, const ScanVariant& variant,
                                             const std::optional<ScanPlan>& plan = {},
                                             bool wants_last_state = false);
/// The same y from the plain loop.
at::Tensor plain_scan(const CrossScan& inputs, const ScanVariant& variant);
/// The plain loop's y and last state, for inputs that have all their parts and four dimensions in
/// B and C.
std::pair<at::Tensor, at::Tensor> plain_loop(const SequenceScan& inputs);

/// The kernels under that plan against the reference, on a small map.
Trial scan_trial(TrialValues& random, at::ScalarType dtype, int64_t states, const ScanPlan& plan,
                 const ScanVariant& variant);

/// The check at first use, of the kernels for that dtype and state, with chunks and without.
void check_scan(c10::Device device, at::ScalarType dtype, int64_t states,
                const ScanVariant& variant);

}  // namespace lockstep::models::detail
