#include "foreign_leaves.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/replica.h>

namespace lockstep::detail {

void ForeignLeaves::check(const at::Tensor& leaf, const std::vector<Replica*>& replicas,
                          bool may_warn) {
  std::erase_if(seen_, [](const auto& each) { return each.expired(); });
  const bool seen_before = std::ranges::any_of(seen_, [&](const auto& each) {
    return each._unsafe_get_target() == leaf.unsafeGetTensorImpl();
  });
  if (!seen_before) {
    for (Replica* replica : replicas) replica->drift().check_structure();
    seen_.emplace_back(leaf.getIntrusivePtr());
  } else if (may_warn && !std::exchange(warned_, true)) {
    // An input is new at each step, so this one is being trained.
    print_lines(fmt::format(
        "warning: a trainable tensor of shape {} gets gradients step after step, but it is not "
        "registered in any attached model, so they are not reduced. If it is a weight, pass it to "
        "register_parameter, or its module to register_module.",
        leaf.sizes()));
  }
}

}  // namespace lockstep::detail
