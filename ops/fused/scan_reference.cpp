#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <lockstep/ops/scan.h>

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

at::Tensor selective_scan(const at::Tensor& u, const at::Tensor& delta, const at::Tensor& A,
                          const at::Tensor& B, const at::Tensor& C, const at::Tensor& D,
                          const at::Tensor& delta_bias) {
  const auto dtype = at::toOpMathType(u.scalar_type());
  const int64_t groups = B.size(1);
  // Steps first, as [batch, G, E, 1] for channels and [batch, G, 1, N] for states.
  const auto by_channel = [&](const at::Tensor& x) {
    return x.unflatten(1, {groups, u.size(1) / groups})
        .unsqueeze(3)
        .movedim(4, 0)
        .contiguous()
        .unbind();
  };
  const auto by_state = [&](const at::Tensor& x) {
    return x.to(dtype).unsqueeze(2).movedim(4, 0).contiguous().unbind();
  };
  const at::Tensor d = at::softplus(delta.to(dtype) + delta_bias.to(dtype).unsqueeze(1));
  const at::Tensor rates = A.to(dtype).unflatten(0, {groups, -1});
  const auto steps = by_channel(d);
  const auto inputs = by_channel(d * u);
  const auto writes = by_state(B);
  const auto reads = by_state(C);

  at::Tensor h = d.new_zeros({});
  std::vector<at::Tensor> outputs;
  for (size_t t = 0; t < steps.size(); ++t) {
    h = (steps[t] * rates).exp() * h + inputs[t] * writes[t];
    outputs.push_back((h * reads[t]).sum(3));
  }
  return at::stack(outputs, 3).flatten(1, 2) + D.to(dtype).unsqueeze(1) * u;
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
