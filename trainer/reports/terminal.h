#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include <lockstep/comm/errors.h>

namespace lockstep::trainer {

/// All that one rank shows the user. While it lives, the library's messages pass through it too.
/// It keeps the warnings among them for the report. A warning is a line that starts with
/// "warning: ", perhaps after a rank, together with the indented lines below it.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  /// Prints to stdout, with control characters spelled out.
  void say(std::string_view line);
  /// The same for stderr, where the library's messages go. Any rank and thread may call it.
  void log(std::string_view line);
  /// Shows a line that the next one replaces. Where that cannot be done, it is said.
  void show_status(std::string_view line);

  /// The warnings since the last call, without the word "warning".
  std::vector<std::string> take_warnings();

 private:
  void keep_warnings(const std::string& lines);

  const bool redraws_;
  std::atomic<bool> shows_status_ = false;
  std::mutex warnings_mutex_;
  std::vector<std::string> warnings_;
  LogHandler earlier_handler_;
};

}  // namespace lockstep::trainer
