#include <ATen/Parallel.h>

#include <lockstep/ops/fused/scan.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

using kernels::divide_up;
using kernels::kRoutes;
using kernels::Scan;
using kernels::Stage;

Scan scan_problem(const ScanInputs& in, const ScanPlan& plan) {
  const auto size = [&](int dim) { return static_cast<int>(in.u.size(dim - 4)); };
  Scan p;
  std::tie(p.batch, p.height, p.width, p.channels) = std::tuple(size(0), size(1), size(2), size(3));
  p.states = static_cast<int>(in.A.size(0));
  p.is_crossed = in.u.dim() == 4;
  p.groups = static_cast<int>(in.delta.size(0));
  p.has_softplus = in.has_softplus;
  const int steps = steps_of_segment(p.states, in.u.device());
  p.segments = static_cast<int>(divide_up(p.height * p.width, steps));
  p.segments_per_chunk = static_cast<int>(divide_up(p.segments, plan.chunks));
  p.chunks = static_cast<int>(divide_up(p.segments, p.segments_per_chunk));
  p.channels_per_task = static_cast<int>(plan.channels_per_task);
  p.runs = static_cast<int>(divide_up(p.channels, p.channels_per_task));
  p.routes = p.groups;
  p.tasks = int64_t{p.batch} * p.groups * p.runs;
  p.route_stride = in.B.stride(0);
  p.pixel_stride = static_cast<int>(in.B.stride(1));
  p.has_logs = in.has_logs;
  p.arrays.delta = kernels::input(in.delta);
  p.arrays.A = kernels::input(in.A);
  p.arrays.bias = kernels::input(in.bias);
  return p;
}

at::Tensor empty_ends(const Scan& p, const at::Tensor& like) {
  return like.new_empty({p.groups, p.batch, p.chunks, p.states + 1, p.channels});
}

void launch_stage(Scan p, Stage stage, c10::Device device) {
  p.stage = stage;
  kernels::launch(p, device);
}

void launch_routes(Scan p, Stage stage, const ScanPlan& plan, c10::Device device) {
  if (p.is_crossed && !plan.routes_at_once) {
    p.routes = 1;
    p.tasks /= kRoutes;
  }
  for (; p.first_route < p.groups; p.first_route += p.routes) launch_stage(p, stage, device);
}

}  // namespace

int steps_of_segment(int64_t states, c10::Device device) {
  return device.is_cuda() && states == 1 ? kernels::kShortSegment : kernels::kSegment;
}

ScanPlan plan_scan(at::IntArrayRef shape, int64_t states, c10::Device device) {
  // Groups are as independent as samples.
  const bool is_crossed = shape.size() == 4;
  const int64_t batch = std::max<int64_t>(is_crossed ? shape[0] : shape[0] * shape[1], 1);
  shape = shape.slice(shape.size() - 4);
  if (device.is_cpu()) {
    // Threads take whole samples, or where there are too few, runs of a sample's channels.
    const int64_t runs = divide_up(at::get_num_threads(), batch);
    return {.channels_per_task = divide_up(divide_up(shape[3], runs), 16) * 16};
  }
  const bool at_once = !at::globalContext().deterministicAlgorithms();
  const int64_t tasks =
      batch * (at_once && is_crossed ? kRoutes : 1) * divide_up(shape[3], kernels::kWarp);
  // These are backward's warps. With one state, forward has half as many.
  const int64_t warps = states == 1 ? divide_up(tasks, 2) : tasks;
  // Chunks cost a second pass. A thread has so many loads in flight, and so much arithmetic that
  // does not wait, that they pay only where some of the GPU's schedulers would have no warp at all.
  // On a short route, the two more launches take longer than the chunks save.
  const int64_t wave = kernels::threads_in_wave(device) / kernels::kWarp;
  const bool is_short = shape[1] * shape[2] <= 64;
  return {.chunks = 4 * warps >= wave || is_short ? 1 : divide_up(wave, warps),
          .routes_at_once = at_once};
}

ScanOutputs scan_forward(const ScanInputs& in, const ScanPlan& plan, const at::Tensor& room) {
  const c10::Device device = in.u.device();
  Scan p = scan_problem(in, plan);
  const std::array<int64_t, 5> saved{p.groups, p.batch, p.segments - 1, p.states, p.channels};
  const ScanOutputs out{in.A.new_empty(in.u.sizes()),
                        room.defined()
                            ? room.narrow(0, 0, c10::multiply_integers(saved)).view(saved)
                            : in.A.new_empty(saved)};
  p.arrays.u = kernels::input(in.u);
  p.arrays.B = kernels::input(in.B);
  if (p.chunks > 1) {
    const at::Tensor ends = empty_ends(p, in.A);
    Scan summary = p;
    summary.arrays.ends = kernels::output(ends);
    summary.arrays.y = kernels::output(out.y);
    launch_stage(summary, Stage::summarize, device);
    summary.arrays = {
        .A = p.arrays.A, .saved = kernels::output(out.saved), .ends = kernels::input(ends)};
    launch_stage(summary, Stage::carry, device);
  } else if (device.is_cuda()) {
    out.y.zero_();
  }
  p.arrays.C = kernels::input(in.C);
  p.arrays.D = kernels::input(in.D);
  p.arrays.saved = kernels::output(out.saved);
  p.arrays.y = kernels::output(out.y);
  launch_routes(p, Stage::forward, plan, device);
  return out;
}

ScanGradients scan_backward(const ScanInputs& in, const at::Tensor& saved,
                            const at::Tensor& of_output, const ScanPlan& plan) {
  const c10::Device device = in.u.device();
  Scan p = scan_problem(in, plan);
  const at::Tensor d_y = kernels::packed(of_output);
  const at::Tensor ends = empty_ends(p, in.A);
  ScanGradients d{in.A.new_empty(in.u.sizes()), at::empty_like(in.delta),
                  in.A.new_empty({p.runs, p.groups, in.B.size(1), 2 * p.states})};
  p.arrays.C = kernels::input(in.C);
  p.arrays.d_y = kernels::input(d_y);
  p.arrays.ends = kernels::output(ends);
  if (p.chunks > 1) {
    Scan summary = p;
    summary.arrays.d_u = kernels::output(d.u);
    launch_stage(summary, Stage::summarize_backward, device);
    summary.arrays = {.A = p.arrays.A, .ends = p.arrays.ends};
    launch_stage(summary, Stage::carry_backward, device);
  } else if (device.is_cuda()) {
    d.u.zero_();
  }
  const at::Tensor parts =
      in.A.new_empty({p.batch * p.chunks, p.states + 2, p.groups * p.channels});
  p.arrays.u = kernels::input(in.u);
  p.arrays.B = kernels::input(in.B);
  p.arrays.D = kernels::input(in.D);
  p.arrays.saved = kernels::input(saved);
  p.arrays.d_u = kernels::output(d.u);
  p.arrays.d_delta = kernels::output(d.delta);
  p.arrays.d_states = kernels::output(d.states);
  p.arrays.d_parameters = kernels::output(parts);
  launch_routes(p, Stage::backward, plan, device);
  d.parameters = kernels::sum_of_parts(parts);
  return d;
}

}  // namespace lockstep::models::detail
