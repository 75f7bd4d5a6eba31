#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <lockstep/ops/fused/scan.h>

namespace lockstep::models {
namespace {

// [batch, H, W, F] → [batch, F, L], in the order in which a route visits the pixels.
at::Tensor along_route(const at::Tensor& map, int route) {
  const at::Tensor steps = (route % 2 == 1 ? map.transpose(1, 2) : map).flatten(1, 2);
  return (route >= 2 ? steps.flip(1) : steps).transpose(1, 2);
}

at::Tensor to_map(const at::Tensor& sequence, int route, int64_t height, int64_t width) {
  const at::Tensor steps = (route >= 2 ? sequence.flip(2) : sequence).transpose(1, 2);
  return route % 2 == 1 ? steps.unflatten(1, {width, height}).transpose(1, 2)
                        : steps.unflatten(1, {height, width});
}

// [4, batch, H, W, F] → [batch, 4, F, L]
at::Tensor along_routes(const at::Tensor& maps) {
  std::vector<at::Tensor> routes = maps.unbind();
  for (int route = 0; route < 4; ++route) routes[route] = along_route(routes[route], route);
  return at::stack(routes, 1);
}

}  // namespace

std::pair<at::Tensor, at::Tensor> detail::plain_loop(const SequenceScan& inputs) {
  const auto& [u, delta, A, B, C, D, delta_bias, has_softplus] = inputs;
  const auto dtype = at::toOpMathType(u.scalar_type());
  const int64_t groups = B.size(1);
  // Steps first, as [batch, G, E, 1] for channels and [batch, G, 1, N] for states.
  const auto by_channel = [&](const at::Tensor& x) {
    return x.unflatten(1, {groups, -1}).unsqueeze(3).movedim(4, 0).contiguous().unbind();
  };
  const auto by_state = [&](const at::Tensor& x) {
    return x.to(dtype).unsqueeze(2).movedim(4, 0).contiguous().unbind();
  };
  at::Tensor d = delta.to(dtype) + delta_bias.to(dtype).unsqueeze(1);
  if (has_softplus) d = at::softplus(d);
  const at::Tensor rates = A.to(dtype).unflatten(0, {groups, -1});
  const auto steps = by_channel(d);
  const auto values = by_channel(d * u);
  const auto writes = by_state(B);
  const auto reads = by_state(C);

  at::Tensor h = d.new_zeros({});
  std::vector<at::Tensor> outputs;
  for (size_t t = 0; t < steps.size(); ++t) {
    h = (steps[t] * rates).exp() * h + values[t] * writes[t];
    outputs.push_back((h * reads[t]).sum(3));
  }
  return {at::stack(outputs, 3).flatten(1, 2) + D.to(dtype).unsqueeze(1) * u, h.flatten(1, 2)};
}

at::Tensor selective_scan(const at::Tensor& u, const at::Tensor& delta, const at::Tensor& A,
                          const at::Tensor& B, const at::Tensor& C, const at::Tensor& D,
                          const at::Tensor& delta_bias) {
  return detail::plain_loop({u, delta, A, B, C, D, delta_bias}).first;
}

at::Tensor detail::plain_scan(const CrossScan& inputs, const ScanVariant& variant) {
  CrossScan in = inputs;
  if (variant.has_logs) in.A = -in.A.exp();
  if (variant.is_crossed) return cross_scan_reference(in);
  // [G, batch, H, W, F] → [batch, G, F, L]
  const auto in_a_row = [](const at::Tensor& x) { return x.flatten(2, 3).permute({1, 0, 3, 2}); };
  const at::Tensor y =
      plain_loop({in_a_row(in.u).flatten(1, 2), in_a_row(in.delta).flatten(1, 2), in.A,
                  in_a_row(in.B), in_a_row(in.C), in.D, in.delta_bias, variant.has_softplus})
          .first;
  return y.unflatten(1, {in.u.size(0), -1}).permute({1, 0, 3, 2}).reshape_as(in.u);
}

at::Tensor cross_scan_reference(const CrossScan& inputs) {
  const auto& [u, delta, A, B, C, D, delta_bias] = inputs;
  const auto routes = selective_scan(along_routes(u.expand(delta.sizes())).flatten(1, 2),
                                     along_routes(delta).flatten(1, 2), A, along_routes(B),
                                     along_routes(C), D, delta_bias)
                          .chunk(4, 1);
  at::Tensor y = to_map(routes[0], 0, u.size(1), u.size(2));
  for (int route = 1; route < 4; ++route)
    y = y + to_map(routes[route], route, u.size(1), u.size(2));
  return y;
}

}  // namespace lockstep::models
