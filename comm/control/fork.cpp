#include "fork.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {
namespace {

struct ForkActions {
  std::mutex mutex;
  std::vector<InForkedChild*> oldest_first;
};

// Never destroyed, since it is used while the process exits.
ForkActions& fork_actions() {
  static auto* const instance = new ForkActions;
  return *instance;
}

thread_local sigset_t mask_before_fork;

// A signal that reached the child before its handlers were put back would be lost in ours.
void before_fork() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &mask_before_fork);
  fork_actions().mutex.lock();
}

void after_fork_in_parent() {
  fork_actions().mutex.unlock();
  pthread_sigmask(SIG_SETMASK, &mask_before_fork, nullptr);
}

}  // namespace

InForkedChild::InForkedChild(std::function<void()> action) : action_(std::move(action)) {
  ForkActions& all = fork_actions();
  static const int error = pthread_atfork(before_fork, after_fork_in_parent, run_all);
  if (error != 0) throw std::system_error(error, std::generic_category(), "pthread_atfork");
  const std::scoped_lock lock(all.mutex);
  all.oldest_first.push_back(this);
}

InForkedChild::~InForkedChild() {
  const std::scoped_lock lock(fork_actions().mutex);
  std::erase(fork_actions().oldest_first, this);
}

void InForkedChild::run_all() {
  std::vector<InForkedChild*> inherited = std::exchange(fork_actions().oldest_first, {});
  // An action may add one of its own, for the child's children.
  fork_actions().mutex.unlock();
  std::ranges::reverse(inherited);
  for (InForkedChild* each : inherited) {
    each->has_run_ = true;
    each->action_();
  }
  pthread_sigmask(SIG_SETMASK, &mask_before_fork, nullptr);
}

UninheritedFile::UninheritedFile(int fd) : fd_(fd) {
  if (fd >= 0) in_child_.emplace([this] { close(std::exchange(fd_, -1)); });
}

UninheritedFile::~UninheritedFile() {
  if (fd_ >= 0) close(release());
}

// The action goes first, since the number may soon belong to another file.
int UninheritedFile::release() {
  in_child_.reset();
  return std::exchange(fd_, -1);
}

}  // namespace lockstep::detail
