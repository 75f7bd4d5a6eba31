#include "crossings.h"

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;

// A model on a GPU may still take or return a tensor on the CPU.
at::Tensor copy_for_collective(const Coordinator& coordinator, const at::Tensor& tensor) {
  return tensor.to_dense().to(coordinator->group().device(), tensor.scalar_type(),
                              /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

at::Tensor gather_rows(const Coordinator& coordinator, const at::Tensor& own, const Cut& cut) {
  const ProcessGroup& group = coordinator->group();
  const int ranks = group.size();
  std::vector<int64_t> shape = own.sizes().vec();
  const auto options = at::dtype(own.scalar_type()).device(group.device());
  // In the usual case the ranks' parts lie one after the other in the result.
  const bool is_in_place = cut.dim == 0 && cut.rows % ranks == 0;
  shape[cut.dim] = cut.of(0, ranks).size;
  is_in_place ? void(shape[0] *= ranks) : void(shape.insert(shape.begin(), ranks));
  const at::Tensor all = at::empty(shape, options);
  std::vector<at::Tensor> parts = is_in_place ? all.chunk(ranks) : all.unbind();
  const at::Tensor slot = parts[group.rank()];
  for (int rank = 0; rank < ranks && !is_in_place; ++rank)
    parts[rank] = parts[rank].narrow(cut.dim, 0, cut.of(rank, ranks).size);
  parts[group.rank()].copy_(own.to_dense());
  coordinator->run({Kind::all_gather, slot, all}, "the rows of DataParallel");
  return (is_in_place ? all : at::cat(parts, cut.dim)).to(own.device());
}

// Backward has a collective, so buckets must wait for it until it has run for the last time.
LinearMap with_collective(const Coordinator& coordinator, const at::Tensor& input, LinearMap map) {
  if (!has_graph(input)) return nullptr;
  return
      [map = std::move(map), expects = std::make_shared<Scope>(coordinator->expect_collectives())](
          const at::Tensor& gradient) {
        at::Tensor result = map(gradient);
        if (!backward_keeps_graph()) expects->reset();
        return result;
      };
}

}  // namespace

Share Cut::of(int rank, int ranks) const {
  const Share share = share_of(rows, rank, ranks);
  return {share.begin * length_of_row, share.size * length_of_row};
}

at::Tensor split_rows(const Coordinator& coordinator, const at::Tensor& whole, const Cut& cut) {
  const int ranks = coordinator->group().size();
  const auto copy_own = [&](const at::Tensor& tensor) {
    const auto [begin, size] = cut.of(coordinator->group().rank(), ranks);
    if (tensor.is_sparse()) return tensor.narrow_copy(cut.dim, begin, size);
    return tensor.narrow(cut.dim, begin, size).clone();
  };
  return cross(Crossing::inward, whole, copy_own,
               with_collective(coordinator, whole, [=](const at::Tensor& gradient) {
                 return join_rows(coordinator, gradient / ranks, cut);
               }));
}

at::Tensor join_rows(const Coordinator& coordinator, const at::Tensor& own, const Cut& cut,
                     const GradientCheck& check) {
  return cross(
      Crossing::outward, own,
      [&](const at::Tensor& tensor) { return gather_rows(coordinator, tensor, cut); },
      [=](const at::Tensor& gradient) {
        if (check) check(gradient);
        return split_rows(coordinator, gradient, cut).mul_(coordinator->group().size());
      });
}

at::Tensor copy_to_rank(const Coordinator& coordinator, const at::Tensor& shared) {
  return cross(
      Crossing::inward, shared, [](const at::Tensor& tensor) { return tensor.clone(); },
      with_collective(coordinator, shared, [=](const at::Tensor& gradient) {
        return sum_of_ranks(coordinator, gradient / coordinator->group().size());
      }));
}

at::Tensor sum_of_ranks(const Coordinator& coordinator, const at::Tensor& own,
                        const GradientCheck& check) {
  const auto add_up = [&](const at::Tensor& tensor) {
    const at::Tensor sum = copy_for_collective(coordinator, tensor);
    coordinator->all_reduce(as_real(sum), "a sum of DataParallel");
    return sum.to(tensor.device());
  };
  return cross(Crossing::outward, own, add_up, [=](const at::Tensor& gradient) {
    if (check) check(gradient);
    return copy_to_rank(coordinator, gradient).mul_(coordinator->group().size());
  });
}

at::Tensor take_from_first(const Coordinator& coordinator, const at::Tensor& own, Crossing crossing,
                           const GradientCheck& check) {
  const auto broadcast = [&](const at::Tensor& tensor) {
    const at::Tensor first = copy_for_collective(coordinator, tensor);
    coordinator->run({Kind::broadcast, first, first}, "an output of DataParallel");
    return first.to(tensor.device());
  };
  return cross(crossing, own, broadcast, [=](const at::Tensor& gradient) {
    if (check) check(gradient);
    return crossing == Crossing::none ? gradient : copy_to_rank(coordinator, gradient);
  });
}

}  // namespace lockstep::detail
