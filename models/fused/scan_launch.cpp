#include <ATen/Parallel.h>

#include <lockstep/models/fused/scan.h>
#include <lockstep/models/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

using kernels::divide_up;
using kernels::kRoutes;
using kernels::ScanProblem;
using kernels::Stage;

ScanProblem scan_problem(const ScanInputs& in, const ScanPlan& plan) {
  const auto size = [&](int dim) { return static_cast<int>(in.u.size(dim)); };
  ScanProblem p;
  std::tie(p.batch, p.height, p.width, p.channels) = std::tuple(size(0), size(1), size(2), size(3));
  p.states = static_cast<int>(in.A.size(0));
  p.segments = static_cast<int>(divide_up(p.height * p.width, kernels::kSegment));
  p.segments_per_chunk = static_cast<int>(plan.segments_per_chunk);
  p.chunks = static_cast<int>(divide_up(p.segments, p.segments_per_chunk));
  p.channels_per_task = static_cast<int>(plan.channels_per_task);
  p.runs = static_cast<int>(divide_up(p.channels, p.channels_per_task));
  p.routes = kRoutes;
  p.tasks = int64_t{p.batch} * p.chunks * kRoutes * p.runs;
  p.route_stride = in.B.stride(0);
  p.pixel_stride = static_cast<int>(in.B.stride(1));
  p.has_logs = in.has_logs;
  p.arrays.delta = kernels::input(in.delta);
  p.arrays.A = kernels::input(in.A);
  p.arrays.bias = kernels::input(in.bias);
  return p;
}

at::Tensor empty_ends(const ScanProblem& p, const at::Tensor& like) {
  return like.new_empty({kRoutes, p.batch, p.chunks, p.states + 1, p.channels});
}

template <Stage kStage>
void summarize_and_carry(const ScanProblem& p, const kernels::Array& saved, c10::Device device) {
  kernels::launch(kernels::Scan<kStage>{p}, device);
  kernels::ScanCarry carry{p, kStage != Stage::summarize};
  carry.tasks = int64_t{p.batch} * kRoutes * p.runs * p.states;
  carry.arrays = {.A = p.arrays.A, .saved = saved, .ends = p.arrays.ends};
  kernels::launch(carry, device);
}

template <Stage kStage>
void launch_routes(ScanProblem p, const ScanPlan& plan, c10::Device device) {
  const auto launch = [&] {
    p.states == 1 ? kernels::launch(kernels::Scan<kStage, kStage == Stage::backward>{p}, device)
                  : kernels::launch(kernels::Scan<kStage>{p}, device);
  };
  if (plan.routes_at_once) return launch();
  p.routes = 1;
  p.tasks /= kRoutes;
  for (; p.first_route < kRoutes; ++p.first_route) launch();
}

}  // namespace

ScanPlan plan_scan(at::IntArrayRef shape, c10::DeviceType device) {
  const int64_t batch = std::max<int64_t>(shape[0], 1);
  const int64_t segments = divide_up(shape[1] * shape[2], kernels::kSegment);
  if (device == at::kCPU) {
    // Threads take whole samples, or where there are too few, runs of a sample's channels.
    const int64_t runs = divide_up(at::get_num_threads(), batch);
    return {segments, divide_up(divide_up(shape[3], runs), 16) * 16, false};
  }
  // Forward has two tasks in a warp. So this is 16 warps or more for each multiprocessor of an
  // H100.
  constexpr int64_t kTasksWanted = 4224;
  const bool at_once = !at::globalContext().deterministicAlgorithms();
  const int64_t tasks =
      batch * (at_once ? kRoutes : 1) * divide_up(shape[3], kernels::kGpuChannels);
  // Chunks cost a second pass, so a grid that is half as large is left as it is.
  const int64_t chunks = 2 * tasks >= kTasksWanted ? 1 : divide_up(kTasksWanted, tasks);
  return {std::max<int64_t>(segments / chunks, 1), kernels::kGpuChannels, at_once};
}

ScanOutputs scan_forward(const ScanInputs& in, const ScanPlan& plan) {
  const c10::Device device = in.u.device();
  ScanProblem p = scan_problem(in, plan);
  const ScanOutputs out{in.A.new_empty(in.u.sizes()),
                        in.A.new_empty({kRoutes, p.batch, p.segments - 1, p.states, p.channels})};
  p.arrays.u = kernels::input(in.u);
  p.arrays.B = kernels::input(in.B);
  if (p.chunks > 1) {
    const at::Tensor ends = empty_ends(p, in.A);
    ScanProblem summary = p;
    summary.arrays.ends = kernels::output(ends);
    if (plan.routes_at_once) summary.arrays.y = kernels::output(out.y);
    summarize_and_carry<Stage::summarize>(summary, kernels::output(out.saved), device);
  } else if (plan.routes_at_once) {
    out.y.zero_();
  }
  p.arrays.C = kernels::input(in.C);
  p.arrays.D = kernels::input(in.D);
  p.arrays.saved = kernels::output(out.saved);
  p.arrays.y = kernels::output(out.y);
  launch_routes<Stage::forward>(p, plan, device);
  return out;
}

ScanGradients scan_backward(const ScanInputs& in, const at::Tensor& saved,
                            const at::Tensor& of_output, const ScanPlan& plan) {
  const c10::Device device = in.u.device();
  ScanProblem p = scan_problem(in, plan);
  const at::Tensor d_y = kernels::packed(of_output);
  const at::Tensor ends = empty_ends(p, in.A);
  ScanGradients d{in.A.new_empty(in.u.sizes()), at::empty_like(in.delta),
                  in.A.new_empty({p.runs, kRoutes, in.B.size(1), 2 * p.states})};
  p.arrays.C = kernels::input(in.C);
  p.arrays.d_y = kernels::input(d_y);
  p.arrays.ends = kernels::output(ends);
  if (p.chunks > 1) {
    ScanProblem summary = p;
    if (plan.routes_at_once) summary.arrays.d_u = kernels::output(d.u);
    summarize_and_carry<Stage::summarize_backward>(summary, {}, device);
  } else if (plan.routes_at_once) {
    d.u.zero_();
  }
  const at::Tensor parts = in.A.new_empty({p.batch * p.chunks, p.states + 2, kRoutes * p.channels});
  p.arrays.u = kernels::input(in.u);
  p.arrays.B = kernels::input(in.B);
  p.arrays.D = kernels::input(in.D);
  p.arrays.saved = kernels::input(saved);
  p.arrays.d_u = kernels::output(d.u);
  p.arrays.d_delta = kernels::output(d.delta);
  p.arrays.d_states = kernels::output(d.states);
  p.arrays.d_parameters = kernels::output(parts);
  launch_routes<Stage::backward>(p, plan, device);
  const at::Tensor sums = parts.sum(0);
  d.A = sums.narrow(0, 0, p.states).t();
  d.D = sums[p.states];
  d.bias = sums[p.states + 1];
  return d;
}

}  // namespace lockstep::models::detail
