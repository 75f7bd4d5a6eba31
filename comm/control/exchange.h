#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// An all-gather of short messages between hosts' memories. It never touches a device.
class Exchange {
 public:
  struct Round {
    std::vector<std::string> messages;  // by rank
    /// Who came last, and for how long others had been waiting. Only rank 0 is sure to know.
    int last_to_arrive = 0;
    std::chrono::duration<double> wait{0};
  };

  virtual ~Exchange() = default;

  /// Blocks until every rank has called it, or the alarm is raised. One thread at a time.
  virtual Round all_gather(std::string_view message) = 0;
};

}  // namespace lockstep::detail
