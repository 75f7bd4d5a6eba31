// Checks the scans' inputs, and brings them into the form that the kernels take. Sizes are read as
// symbols, so that a compiled model takes any batch.
#include "scan.h"

#include <fmt/format.h>

namespace lockstep::models {
namespace detail {
namespace {

using c10::SymInt;
using kernels::kRoutes;

/// Checks the inputs of one scan against its `u`.
struct Shapes {
  void expect(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) const {
    if (tensor.defined() && tensor.sym_sizes() == shape && tensor.device() == device) return;
    throw std::invalid_argument(
        c10::str(scan, ": ", name, " must be ", shape, " on ", device, ", and is ",
                 tensor.defined() ? c10::str(tensor.sym_sizes(), " on ", tensor.device())
                                  : std::string("undefined"),
                 "."));
  }

  // A symbol is taken to be small, since a test would bound it.
  void limit(const SymInt& steps, const SymInt& channels, const SymInt& states) const {
    const SymInt elements = steps * (channels + kernels::kPack).max(2 * states);
    if (elements.maybe_as_int().value_or(0) <= INT32_MAX) return;
    throw std::invalid_argument(
        fmt::format("{}: one sample's map must have fewer than 2^31 elements.", scan));
  }

  const char* scan;
  c10::Device device;
};

void check_shapes(const CrossScan& inputs) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  if (!u.defined() || u.dim() != 4 || !A.defined() || A.dim() != 2 ||
      u.sym_size(1) * u.sym_size(2) * u.sym_size(3) * A.sym_size(1) == 0) {
    throw std::invalid_argument(
        "cross_scan: u must be [batch, H, W, E] and A [4E, N], none of H, W, E and N zero.");
  }
  const auto [batch, H, W, E, N] =
      std::tuple(u.sym_size(0), u.sym_size(1), u.sym_size(2), u.sym_size(3), A.sym_size(1));
  const Shapes shapes{"cross_scan", u.device()};
  shapes.limit(H * W, E, N);
  shapes.expect("delta", delta, {kRoutes, batch, H, W, E});
  shapes.expect("A", A, {kRoutes * E, N});
  shapes.expect("B", B, {kRoutes, batch, H, W, N});
  shapes.expect("C", C, {kRoutes, batch, H, W, N});
  shapes.expect("D", D, {kRoutes * E});
  shapes.expect("delta_bias", bias, {kRoutes * E});
}

// Fills in what was left out, and gives B and C four dimensions and the same groups.
SequenceScan completed(SequenceScan in) {
  if (!in.u.defined() || in.u.dim() != 3 || !in.A.defined() || in.A.dim() != 2 ||
      in.A.is_complex() || in.u.sym_size(1) * in.u.sym_size(2) * in.A.sym_size(1) == 0) {
    throw std::invalid_argument(
        "selective_scan: u must be [batch, channels, L] and A a real [channels, N], with none of "
        "channels, L and N zero.");
  }
  const auto [batch, channels, L, N] =
      std::tuple(in.u.sym_size(0), in.u.sym_size(1), in.u.sym_size(2), in.A.sym_size(1));
  const Shapes shapes{"selective_scan", in.u.device()};
  shapes.expect("delta", in.delta, {batch, channels, L});
  shapes.expect("A", in.A, {channels, N});
  for (const auto& [name, tensor] : {std::pair("D", &in.D), {"delta_bias", &in.delta_bias}}) {
    if (!tensor->defined()) *tensor = in.A.new_zeros_symint({channels});
    shapes.expect(name, *tensor, {channels});
  }
  SymInt groups = 1;
  for (const auto& [name, tensor] : {std::pair("B", &in.B), {"C", &in.C}}) {
    if (tensor->dim() == 2) {
      shapes.expect(name, *tensor, {channels, N});
      *tensor = tensor->unsqueeze(2).expand_symint({batch, channels, N, L});
    }
    if (tensor->dim() == 3) *tensor = tensor->unsqueeze(1);
    const SymInt own = tensor->dim() == 4 ? tensor->sym_size(1) : 1;
    shapes.expect(name, *tensor, {batch, own, N, L});
    if (own == 0 || channels % own != 0 || groups.max(own) % groups.min(own) != 0) {
      throw std::invalid_argument(c10::str("selective_scan: ", name, " has ", own,
                                           " groups, which must divide the ", channels,
                                           " channels, and fit those of B."));
    }
    groups = groups.max(own);
  }
  for (at::Tensor* tensor : {&in.B, &in.C}) {
    if (tensor->sym_size(1) != groups)
      *tensor = tensor->repeat_interleave_symint(groups / tensor->sym_size(1), 1);
  }
  shapes.limit(L, channels / groups, N);
  return in;
}

// A GPU's thread loads a whole pack of channels.
CrossScan with_whole_packs(const CrossScan& in) {
  const SymInt channels = in.u.sym_size(-1);
  const auto of_map = [&](const at::Tensor& x) {
    return at::constant_pad_nd_symint(x, {0, kernels::kPack - (channels % kernels::kPack)});
  };
  const auto of_routes = [&](const at::Tensor& x) {
    return of_map(x.unflatten_symint(-1, {in.delta.sym_size(0), channels})).flatten(-2);
  };
  return {of_map(in.u), of_map(in.delta), of_routes(in.A.t()).t(), in.B,
          in.C,         of_routes(in.D),  of_routes(in.delta_bias)};
}

// The result is a sum over the states, so a GPU can take them in parts. The first part adds D·u.
CrossScan with_part_of_states(const CrossScan& in, int64_t first) {
  const auto part = [&](const at::Tensor& x) {
    return x.slice(-1, first, first + kernels::kMostGpuStates);
  };
  return {in.u,         in.delta,   part(in.A),
          part(in.B),   part(in.C), first == 0 ? in.D : at::zeros_like(in.D),
          in.delta_bias};
}

// `fused_scan` for any number of channels and states, and any dtypes.
std::pair<at::Tensor, at::Tensor> scan_of_any_size(const CrossScan& in, const ScanVariant& variant,
                                                   bool wants_last_state) {
  const auto scan = [&](const CrossScan& changed) {
    return scan_of_any_size(changed, variant, wants_last_state);
  };
  const SymInt channels = in.u.sym_size(-1);
  if (in.u.is_cuda() && channels % kernels::kPack != 0) {
    const auto [y, last] = scan(with_whole_packs(in));
    return {y.narrow_symint(-1, 0, channels),
            wants_last_state ? last.narrow_symint(2, 0, channels) : last};
  }
  if (in.u.is_cuda() && in.A.sym_size(1) > kernels::kMostGpuStates) {
    auto [y, last] = scan(with_part_of_states(in, 0));
    for (int64_t first = kernels::kMostGpuStates; first < in.A.sym_size(1);
         first += kernels::kMostGpuStates) {
      const auto [more, more_states] = scan(with_part_of_states(in, first));
      y = y + more;
      if (wants_last_state) last = at::cat({last, more_states}, 3);
    }
    return {y, last};
  }
  const auto common = at::promote_types(in.u.scalar_type(), in.delta.scalar_type());
  const auto dtype = at::isFloatingType(common) ? common : at::kFloat;
  return fused_scan({in.u.to(dtype), in.delta.to(dtype), in.A, in.B, in.C, in.D, in.delta_bias},
                    variant, {}, wants_last_state);
}

bool has_scan_kernels(const at::Tensor& u, const at::Tensor& delta) {
  return at::promote_types(u.scalar_type(), delta.scalar_type()) != at::kDouble &&
         (u.is_cpu() || u.is_cuda() || u.is_meta());
}

}  // namespace
}  // namespace detail

at::Tensor cross_scan(const CrossScan& inputs) {
  detail::check_shapes(inputs);
  if (!detail::has_scan_kernels(inputs.u, inputs.delta)) return cross_scan_reference(inputs);
  return detail::scan_of_any_size(inputs, {}, /*wants_last_state=*/false).first;
}

at::Tensor sequence_scan(const SequenceScan& inputs, at::Tensor* last_state) {
  const SequenceScan in = detail::completed(inputs);
  if (!detail::has_scan_kernels(in.u, in.delta)) {
    const auto [y, last] = detail::plain_loop(in);
    if (last_state != nullptr) *last_state = last.detach();
    return y;
  }
  // The kernels' lanes take neighbouring channels, so a sequence becomes a map of one row:
  // [batch, G, F, L] → [G, batch, 1, L, F]
  const auto as_map = [](const at::Tensor& x) { return x.permute({1, 0, 3, 2}).unsqueeze(2); };
  const c10::SymInt groups = in.B.sym_size(1);
  const auto by_group = [&](const at::Tensor& x) {
    return as_map(x.unflatten_symint(1, {groups, x.sym_size(1) / groups}));
  };
  const auto [y, last] = detail::scan_of_any_size(
      {by_group(in.u), by_group(in.delta), in.A, as_map(in.B), as_map(in.C), in.D, in.delta_bias},
      {.is_crossed = false, .has_softplus = in.delta_softplus}, last_state != nullptr);
  if (last_state != nullptr) *last_state = last.transpose(0, 1).flatten(1, 2);
  return y.squeeze(2).permute({1, 0, 3, 2}).contiguous().flatten(1, 2);
}

}  // namespace lockstep::models
