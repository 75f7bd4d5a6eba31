#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Compares values between the ranks from places that may not block, such as a destructor. A value
/// travels with the rank's next host collective, and is compared once every rank has sent one.
class DeferredChecks {
 public:
  /// Takes every rank's value, and returns an error message or nothing.
  using Compare = std::function<std::optional<std::string>(const std::vector<std::string>&)>;

  /// Not collective. `key` must be the same on all ranks, and is used only once.
  void add(const std::string& key, std::string value, Compare compare);

  /// `payload`, followed by the values that have not been sent yet.
  std::string append_to(std::string_view payload);
  /// Removes those values from every rank's payload, and runs the checks that are now complete.
  /// Returns the first error, which is the same on all ranks.
  std::optional<std::string> take_from(std::vector<std::string>& payloads);

 private:
  struct Check {
    std::map<size_t, std::string> values;  // by rank
    Compare compare;
  };

  std::mutex mutex_;
  std::map<std::string, Check> checks_;
  std::vector<std::string> unsent_;  // a key, then its value
};

}  // namespace lockstep::detail
