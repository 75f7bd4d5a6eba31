#pragma once

#include <functional>
#include <optional>

namespace lockstep::detail {

/// If the process forks while this lives, the child runs `action` before `fork` returns there. The
/// latest action runs first, with all signals blocked, and none runs again in a grandchild.
///
/// The child has only the thread that forked. So an action must not throw, wait for a thread, or
/// take a lock that another thread may have held.
class InForkedChild {
 public:
  explicit InForkedChild(std::function<void()> action);
  InForkedChild(const InForkedChild&) = delete;
  InForkedChild& operator=(const InForkedChild&) = delete;
  ~InForkedChild();

  /// Whether this is a child's copy of an object that its parent made.
  bool has_run() const { return has_run_; }

 private:
  static void run_all();

  std::function<void()> action_;
  bool has_run_ = false;
};

/// Owns a file descriptor, which a forked child closes at once.
class UninheritedFile {
 public:
  explicit UninheritedFile(int fd);
  UninheritedFile(const UninheritedFile&) = delete;
  UninheritedFile& operator=(const UninheritedFile&) = delete;
  ~UninheritedFile();

  /// It is -1 in a child.
  int fd() const { return fd_; }
  int release();

 private:
  int fd_;
  std::optional<InForkedChild> in_child_;
};

}  // namespace lockstep::detail
