#include "metrics.h"

namespace lockstep {

void Mean::add(const at::Tensor& sum, int64_t count) {
  count_ += count;
  if (!sum.defined()) return;
  const at::Tensor term = sum.detach().sum(at::kDouble);
  if (count == 0) term.nan_to_num_(0);
  on_device_ = on_device_.defined() ? on_device_ + term : term;
}

void Mean::add(double sum, int64_t count) {
  if (count != 0 || !std::isnan(sum)) on_host_ += sum;
  count_ += count;
}

Mean::Result Mean::reduce(const ProcessGroup& group, Site site) const {
  const double own = on_host_ + (on_device_.defined() ? on_device_.item<double>() : 0);
  const double sum = group.reduce(own, Reduce::sum, site);
  const int64_t count = group.reduce(count_, Reduce::sum, site);
  return {count > 0 ? sum / static_cast<double>(count) : NAN, count};
}

}  // namespace lockstep
