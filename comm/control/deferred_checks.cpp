#include "deferred_checks.h"

#include <utility>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {

void DeferredChecks::add(const std::string& key, std::string value, Compare compare) {
  const std::scoped_lock lock(mutex_);
  checks_[key].compare = std::move(compare);
  unsent_.push_back(key);
  unsent_.push_back(std::move(value));
}

std::string DeferredChecks::append_to(std::string_view payload) {
  const std::scoped_lock lock(mutex_);
  std::string message(payload);
  wire::put(message, std::exchange(unsent_, {}));
  wire::put(message, payload.size());
  return message;
}

std::optional<std::string> DeferredChecks::take_from(std::vector<std::string>& payloads) {
  const std::scoped_lock lock(mutex_);
  std::optional<std::string> error;
  for (size_t rank = 0; rank < payloads.size(); ++rank) {
    const std::string_view message = payloads[rank];
    size_t length = 0;
    std::vector<std::string> sent;
    wire::unpack(message.substr(message.size() - sizeof length), length);
    wire::unpack(message.substr(length), sent);
    payloads[rank].resize(length);

    for (size_t index = 0; index < sent.size(); index += 2) {
      Check& check = checks_[sent[index]];
      check.values[rank] = std::move(sent[index + 1]);
      if (check.values.size() < payloads.size()) continue;
      std::vector<std::string> values;
      for (auto& [sender, value] : check.values) values.push_back(std::move(value));
      if (!error) error = check.compare(values);
      checks_.erase(sent[index]);
    }
  }
  return error;
}

}  // namespace lockstep::detail
