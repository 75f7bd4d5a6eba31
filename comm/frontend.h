#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/export.h>

namespace lockstep {
class ProcessGroup;
}

// For lockstep's own use: what a frontend in another language needs besides the public interface.
namespace lockstep::detail {

/// Phrases of lockstep's messages that name C++, each with its replacement.
using Wording = std::vector<std::pair<std::string, std::string>>;
LOCKSTEP_API void set_wording(Wording wording);
/// The text with those replacements made, in their order.
LOCKSTEP_API std::string reworded(std::string text);

/// Says which line of the user's this rank is at, or nothing. The watchdog's thread calls it when a
/// job stalls, so it must return promptly whatever the other threads are doing.
using Locator = std::function<std::string()>;
LOCKSTEP_API void set_locator(Locator locator);

/// How many ranks the launcher has started. It needs no group.
LOCKSTEP_API int launched_ranks();

/// If lockstep has thrown the error on all ranks at once: whether this is the one that prints it.
LOCKSTEP_API std::optional<bool> prints_shared_error(const std::exception& error);

/// Not collective. Once every rank has called this with that key, all run `action` inside the same
/// later collective. It never runs if a rank leaves that out.
LOCKSTEP_API void when_all_ranks_ask(const ProcessGroup& group, const std::string& key,
                                     std::function<void()> action);

/// Collective. Ends the group now, whoever still has a copy of it.
LOCKSTEP_API void close_group(const ProcessGroup& group);

}  // namespace lockstep::detail
