#include "operators.h"

#include <list>

#include <ATen/record_function.h>

#include <lockstep/core/tensors/storage.h>

namespace lockstep::detail {
namespace {

using CastObserver = std::function<void(const at::Tensor&, const at::Tensor&)>;

thread_local std::vector<CastObserver> cast_observers;

struct CastInput final : at::ObserverContext {
  explicit CastInput(at::Tensor tensor) : tensor(std::move(tensor)) {}
  at::Tensor tensor;
};

std::unique_ptr<at::ObserverContext> before_cast(const at::RecordFunction& record) {
  if (std::string_view(record.name()) != "aten::_to_copy") return nullptr;
  return std::make_unique<CastInput>(record.inputs()[0].toTensor());
}

void after_cast(const at::RecordFunction& record, at::ObserverContext* input) {
  if (input == nullptr || record.outputs().empty()) return;
  for (const CastObserver& observer : cast_observers) {
    observer(static_cast<CastInput*>(input)->tensor, record.outputs()[0].toTensor());
  }
}

struct UseObservers {
  std::mutex mutex;
  std::list<std::pair<at::Tensor, std::function<void()>>> all;
};

UseObservers& use_observers() {
  static UseObservers instance;
  return instance;
}

bool holds_alias(const c10::IValue& value, const at::Tensor& tensor) {
  if (value.isList()) {
    return std::ranges::any_of(value.toListRef(),
                               [&](const c10::IValue& each) { return holds_alias(each, tensor); });
  }
  return value.isTensor() && same_storage(value.toTensor(), tensor);
}

std::unique_ptr<at::ObserverContext> before_use(const at::RecordFunction& record) {
  thread_local bool observing = false;  // An observer runs operators too.
  if (std::exchange(observing, true)) return nullptr;
  const Scope done = defer([] { observing = false; });
  const std::scoped_lock lock(use_observers().mutex);
  for (const auto& entry : use_observers().all) {
    const auto uses = [&](const c10::IValue& input) { return holds_alias(input, entry.first); };
    if (std::ranges::any_of(record.inputs(), uses)) entry.second();
  }
  return nullptr;
}

}  // namespace

Scope observe_casts(CastObserver observer) {
  cast_observers.push_back(std::move(observer));
  if (cast_observers.size() > 1) return defer([] { cast_observers.pop_back(); });
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(before_cast, after_cast)
                                                     .needsInputs(true)
                                                     .needsOutputs(true)
                                                     .scopes({at::RecordScope::FUNCTION}));
  return defer([handle] {
    at::removeCallback(handle);
    cast_observers.pop_back();
  });
}

Scope observe_uses(const at::Tensor& tensor, std::function<void()> observer) {
  UseObservers& known = use_observers();
  const std::scoped_lock lock(known.mutex);
  const auto entry = known.all.emplace(known.all.end(), tensor, std::move(observer));
  const auto handle = at::addGlobalCallback(
      at::RecordFunctionCallback(before_use).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  return defer([&known, entry, handle] {
    at::removeCallback(handle);
    const std::scoped_lock lock(known.mutex);
    known.all.erase(entry);
  });
}

}  // namespace lockstep::detail
