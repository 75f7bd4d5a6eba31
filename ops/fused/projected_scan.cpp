// A route only reorders the pixels, so the projections of all four are one product on the map.
// Doing them in the scan's own node spares backward the copies that would join the parts'
// gradients.
#include <ATen/OpMathType.h>

#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/scan.h>
#include <lockstep/ops/kernels/launch.h>
#include <lockstep/ops/products.h>

namespace lockstep::models::detail {
namespace {

// [pixels, 4 · columns] as [4, pixels, columns].
at::Tensor by_route(const at::Tensor& projected) {
  return projected.unflatten(1, {kernels::kRoutes, -1}).transpose(0, 1);
}

at::Tensor with_projections(const at::Tensor& u, const ScanWeights& w,
                            at::Tensor (*scan)(const CrossScan&)) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t states = w.a_logs.size(1);
  const auto parts = at::linear(u, w.x_proj.flatten(0, 1).to(u.scalar_type()))
                         .unflatten(3, {kernels::kRoutes, w.x_proj.size(1)})
                         .movedim(3, 0)
                         .split_with_sizes({w.dt_projs.size(2), states, states}, 4);
  const at::Tensor delta =
      at::bmm(parts[0].flatten(1, 3), w.dt_projs.transpose(1, 2).to(u.scalar_type()));
  return scan({.u = u,
               .delta = delta.unflatten(1, u.sizes().slice(0, 3)),
               .A = -w.a_logs.to(at::toOpMathType(w.a_logs.scalar_type())).exp(),
               .B = parts[1],
               .C = parts[2],
               .D = w.ds,
               .delta_bias = w.dt_bias.flatten()});
}

// x_proj and dt_projs in the dtype of `u`. cuBLAS's fast kernels take only rows that are aligned to
// 16 bytes, so on a GPU zeros fill each route's projection up to that. dt_projs then takes all of a
// route's columns, and has zeros for those of B and C.
std::array<at::Tensor, 2> as_operands(const at::Tensor& x_proj, const at::Tensor& dt_projs,
                                      const at::Tensor& u) {
  if (u.is_cpu()) return {x_proj.to(u.scalar_type()), dt_projs.to(u.scalar_type())};
  const int64_t columns = kernels::divide_up(x_proj.size(1), 8) * 8;
  const auto both = u.new_zeros({2, kernels::kRoutes, columns, u.size(3)}).unbind();
  const std::array operands{both[0], both[1].view({kernels::kRoutes, -1, columns})};
  operands[0].narrow(1, 0, x_proj.size(1)).copy_(x_proj);
  operands[1].narrow(2, 0, dt_projs.size(2)).copy_(dt_projs);
  return operands;
}

struct ProjectedScan : torch::autograd::Function<ProjectedScan> {
  // `wide` is the projection to B and C, in fp32.
  static ScanInputs inputs_of(const at::Tensor& u, const ScanWeights& w, const at::Tensor& delta,
                              const at::Tensor& wide) {
    const auto fp32 = kernels::packed_floats;
    const int64_t states = w.a_logs.size(1);
    return {u,
            delta,
            fp32(w.a_logs.t()),
            wide.narrow(2, 0, states),
            wide.narrow(2, states, states),
            fp32(w.ds),
            fp32(w.dt_bias),
            true};
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& u, const at::Tensor& x_proj,
                            const at::Tensor& dt_projs, const at::Tensor& dt_bias,
                            const at::Tensor& a_logs, const at::Tensor& ds) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto casts = as_operands(x_proj, dt_projs, u);
    const at::Tensor projected =
        by_route(nn::detail::product(u.flatten(0, 2), casts[0].flatten(0, 1).t()));
    const at::Tensor delta =
        nn::detail::product(projected.narrow(2, 0, casts[1].size(2)), casts[1].transpose(1, 2));
    const at::Tensor wide = projected.slice(2, dt_projs.size(2), x_proj.size(1)).to(at::kFloat);
    const ScanPlan plan = plan_scan(u.sizes(), a_logs.size(1), u.device());
    const auto [y, saved] =
        scan_forward(inputs_of(u, {x_proj, dt_projs, dt_bias, a_logs, ds}, delta, wide), plan);
    context->save_for_backward({u, x_proj, dt_projs, dt_bias, a_logs, ds, casts[0], casts[1],
                                projected, delta, wide, saved});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list in = context->get_saved_variables();
    if (at::GradMode::is_enabled()) {
      return backward_of_plain({in.begin(), in.begin() + 6}, gradients[0],
                               [](const variable_list& x) {
                                 return plain_projected_scan(x[0], {x[1], x[2], x[3], x[4], x[5]});
                               });
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto [u, x_proj, dt_projs, projected, delta, wide, saved] =
        std::tie(in[0], in[6], in[7], in[8], in[9], in[10], in[11]);
    const auto [rank, columns, depth] = std::tuple(in[2].size(2), in[1].size(1), dt_projs.size(2));
    const ScanGradients d =
        scan_backward(inputs_of(u, {in[1], in[2], in[3], in[4], in[5]}, delta, wide), saved,
                      gradients[0], plan_scan(u.sizes(), in[4].size(1), u.device()));

    const at::Tensor d_projected =
        u.new_empty({projected.size(1), kernels::kRoutes * projected.size(2)});
    nn::detail::product_into(by_route(d_projected).narrow(2, 0, depth), d.delta, dt_projs);
    by_route(d_projected).slice(2, rank, columns).copy_(kernels::sum_of_parts(d.states));
    const at::Tensor d_u = d.u.to(u.scalar_type());
    nn::detail::product_into(d_u.flatten(0, 2), d_projected, x_proj.flatten(0, 1), /*adds=*/true);
    const variable_list d_weights{in[1].new_empty(x_proj.sizes()),
                                  in[2].new_empty(dt_projs.sizes())};
    nn::detail::product_into(d_weights[0].flatten(0, 1), d_projected.t(), u.flatten(0, 2));
    nn::detail::deep_product_into(d_weights[1], d.delta.transpose(1, 2),
                                  projected.narrow(2, 0, depth));
    return {d_u,
            d_weights[0].narrow(1, 0, columns),
            d_weights[1].narrow(2, 0, rank),
            d.of_bias().view_as(in[3]),
            d.of_rates(),
            d.of_skip()};
  }
};

}  // namespace

at::Tensor plain_projected_scan(const at::Tensor& u, const ScanWeights& weights) {
  return with_projections(u, weights, cross_scan_reference);
}

at::Tensor projected_scan(const at::Tensor& u, const ScanWeights& w) {
  const bool is_small =
      u.numel() > 0 &&
      u.size(1) * u.size(2) * std::max(u.size(3), 4 * w.x_proj.size(1)) <= INT32_MAX;
  const int64_t states = w.a_logs.size(1);
  if (!kernels::has_kernels(u) || !is_small || (u.is_cuda() && states > kernels::kMostGpuStates))
    return with_projections(u, w, cross_scan);
  check_one_device("projected_scan", {u, w.x_proj, w.dt_projs, w.dt_bias, w.a_logs, w.ds});
  check_scan(u.device(), u.scalar_type(), states, {.has_logs = true});
  return ProjectedScan::apply(kernels::packed(u), w.x_proj, w.dt_projs, w.dt_bias, w.a_logs, w.ds);
}

}  // namespace lockstep::models::detail
