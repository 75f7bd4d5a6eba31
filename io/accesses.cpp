#include "accesses.h"

#include <list>
#include <mutex>

namespace lockstep::io {
namespace {

struct OpenAccesses {
  std::mutex mutex;
  std::list<OpenAccess> oldest_first;
};

// Never destroyed, since a stalled thread may outlive `main`.
OpenAccesses& open_accesses() {
  static auto* const instance = new OpenAccesses;
  return *instance;
}

}  // namespace

std::shared_ptr<void> watch(Access access, const std::filesystem::path& path) {
  OpenAccesses& all = open_accesses();
  const std::scoped_lock lock(all.mutex);
  const auto place = all.oldest_first.insert(all.oldest_first.end(),
                                             {access, path, std::chrono::steady_clock::now()});
  return {nullptr, [&all, place](void*) {
            const std::scoped_lock lock(all.mutex);
            all.oldest_first.erase(place);
          }};
}

std::optional<OpenAccess> oldest_open_access() {
  OpenAccesses& all = open_accesses();
  const std::scoped_lock lock(all.mutex);
  if (all.oldest_first.empty()) return {};
  return all.oldest_first.front();
}

}  // namespace lockstep::io
