#include "saved_tensors.h"

#include <lockstep/core/backward/engine.h>

namespace lockstep::detail {

SavedTensorHooks current_saved_tensor_hooks() {
  if (const SavedTensorHooks* const hooks = active_saved_tensor_hooks()) return *hooks;
  const auto keep = [](const at::Tensor& tensor) -> Unpack {
    // Without its graph, or an output would keep its own node alive.
    return [version = SavedVersion(tensor), data = tensor.tensor_data()] {
      version.check();
      return data;
    };
  };
  return {.pack = keep, .hold = keep, .prepare_replay = [] {
            return [](const std::function<void()>& work) { work(); };
          }};
}

Scope use_saved_tensor_hooks(SavedTensorHooks hooks) {
  install_engine();
  auto owned = std::make_shared<const SavedTensorHooks>(std::move(hooks));
  const SavedTensorHooks* const outer = std::exchange(active_saved_tensor_hooks(), owned.get());
  return {nullptr, [owned, outer](void*) { active_saved_tensor_hooks() = outer; }};
}

SavedVersion::SavedVersion(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()) {
  if (counter_.enabled()) version_ = counter_.current_version();
}

bool SavedVersion::is_current() const {
  return !counter_.enabled() || counter_.current_version() == version_;
}

void SavedVersion::check() const {
  TORCH_CHECK(is_current(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: it is at version ",
              counter_.current_version(), "; expected version ", version_, " instead.");
}

}  // namespace lockstep::detail
