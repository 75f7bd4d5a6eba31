#include "frontend.h"

#include <lockstep/comm/communicator.h>
#include <lockstep/launcher/launch.h>

namespace lockstep::detail {

int launched_ranks() { return launcher::detect_launch(launcher::current_environment()).size; }

std::optional<bool> prints_shared_error(const std::exception& error) {
  const auto* const shared = dynamic_cast<const SharedError*>(&error);
  return shared != nullptr ? std::optional(shared->print_here) : std::nullopt;
}

void when_all_ranks_ask(const ProcessGroup& group, const std::string& key,
                        std::function<void()> action) {
  group.communicator().deferred_checks().add(key, {}, [action = std::move(action)](const auto&) {
    action();
    return std::nullopt;
  });
}

void close_group(const ProcessGroup& group) { group.communicator().close(); }

}  // namespace lockstep::detail
