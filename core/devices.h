#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

namespace detail {
LOCKSTEP_API void audit_devices(c10::Device device, const ModelView& model,
                                const NamedTensors& inputs);
LOCKSTEP_API void make_frozen_copy(const ProcessGroup& group, const ModelView& model,
                                   const ModelView& copy, Site site);
}  // namespace detail

/// Throws std::invalid_argument, with the name and both devices, for each parameter, buffer and
/// input that is not on this rank's device. Inputs may nest as for `to_device`. Not collective.
template <class... Inputs>
void audit_devices(const ProcessGroup& group, const ModelView& model, Inputs... inputs) {
  detail::NamedTensors named;
  int input = 0;
  [[maybe_unused]] const auto collect = [&](auto& batch) {
    int member = 0;
    detail::for_each_tensor(batch, [&](const at::Tensor& tensor) {
      named.emplace_back(c10::str("tensor ", member++, " of input ", input), tensor);
    });
    ++input;
  };
  (collect(inputs), ...);
  detail::audit_devices(group.device(), model, named);
}

/// Collective. Turns `copy`, a second model built like `model`, into a frozen copy of rank 0's
/// `model`: on this rank's device, in eval mode, sharing no memory with it.
///
///     Net reference = lockstep::frozen_copy(group, *model, Net(options));
template <class Holder>
Holder frozen_copy(const ProcessGroup& group, const ModelView& model, Holder copy,
                   Site site = Site::current()) {
  detail::make_frozen_copy(group, model, *copy, site);
  return copy;
}

}  // namespace lockstep
