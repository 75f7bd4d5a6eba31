#include "ema.h"

#include <ATen/OpMathType.h>

#include <lockstep/core/reducer.h>

namespace lockstep {

using detail::part_of;

Ema::Ema(const DistributedDataParallel& ddp, double decay)
    : reducer_(ddp.reducer()), decay_(decay) {
  if (!(decay >= 0 && decay <= 1)) throw std::invalid_argument("an EMA's decay goes from 0 to 1.");
  std::set<const void*> seen;
  for (auto& [name, tensor] : nn::detail::state_of(reducer_->replica().model())) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    // In 16 bits, steps of 1 − decay would round to nothing.
    const auto dtype = at::toOpMathType(tensor.scalar_type());
    entries_.push_back({std::move(name), tensor, part_of(tensor).values.to(dtype, false, true)});
  }
}

void Ema::update() {
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_dtype;
  for (const Entry& entry : entries_) {
    auto& [averages, values] = by_dtype[entry.average.scalar_type()];
    averages.push_back(entry.average);
    values.push_back(part_of(entry.tensor).values.to(entry.average.scalar_type()));
  }
  for (const auto& [dtype, lists] : by_dtype) {
    at::isFloatingType(dtype) ? at::_foreach_lerp_(lists.first, lists.second, 1 - decay_)
                              : at::_foreach_copy_(lists.first, lists.second);
  }
}

Scope Ema::swap_in() {
  reducer_->release_blocks();
  std::vector<std::pair<at::Tensor, at::Tensor>> originals;
  for (const Entry& entry : entries_) {
    const at::Tensor values = part_of(entry.tensor).values;
    originals.emplace_back(values, values.clone());
    values.copy_(entry.average);
  }
  return {nullptr, [reducer = reducer_, originals = std::move(originals)](void*) {
            // While an error unwinds, a block that is being gathered may never arrive.
            if (std::uncaught_exceptions() == 0) reducer->release_blocks();
            for (const auto& [values, original] : originals) values.copy_(original);
          }};
}

void Ema::checkpoint(Archive& archive) {
  for (const Entry& entry : entries_) {
    archive.part(entry.name, part_of(entry.tensor).with(entry.average));
  }
}

}  // namespace lockstep
