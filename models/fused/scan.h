#pragma once

#include <lockstep/models/kernels/problems.h>
#include <lockstep/models/scan.h>

namespace lockstep::models::detail {

/// How a scan is cut into tasks.
struct ScanPlan {
  int64_t segments_per_chunk = 0;
  int64_t channels_per_task = 0;
  /// Whether the four routes run at once and add atomically, in an order that varies.
  bool routes_at_once = false;
};

/// For a map of [batch, H, W, E]. It depends on the shape, the CPU's threads, and whether
/// deterministic algorithms are asked for.
ScanPlan plan_scan(at::IntArrayRef shape, c10::DeviceType device);

/// The kernels' inputs, in the layouts of `kernels::ScanProblem`. B and C have the same strides.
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

/// `cross_scan` without its checks. A plan replaces the usual one.
at::Tensor fused_scan(const CrossScan& inputs, const std::optional<ScanPlan>& plan = {});

/// Throws unless `scan` agrees with the reference, forward and backward, on a small problem.
void check_against_reference(const std::function<at::Tensor(const CrossScan&)>& scan,
                             c10::Device device, at::ScalarType dtype);

/// The same for the kernel, once for each GPU and dtype.
void check_kernel_once(c10::Device device, at::ScalarType dtype);

}  // namespace lockstep::models::detail
