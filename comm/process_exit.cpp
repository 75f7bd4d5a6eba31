#include "process_exit.h"

#include <cstdio>
#include <cstdlib>

#include <c10/util/Exception.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/fork.h>
#include <lockstep/comm/errors.h>

namespace lockstep {
namespace detail {
namespace {

void start_afresh();

struct Process {
  std::mutex mutex;
  std::vector<Communicator*> groups;
  std::function<void()> orderly_exit;
  bool reports_uncaught = false;
  std::terminate_handler earlier_handler = nullptr;
  /// Set once the process is one of several ranks.
  std::optional<int> rank;
  std::atomic<int> failure_status = 0;
  bool is_child_of_rank = false;
  InForkedChild in_child{start_afresh};
};

// Never destroyed, since it is used while the process exits.
Process*& current_process() {
  static auto* instance = new Process;
  return instance;
}

Process& process() { return *current_process(); }

// An exit handler cannot be removed, so the child's finds no group to close and no MPI to finalize.
void start_afresh() {
  const Process& parent = *std::exchange(current_process(), new Process);
  process().is_child_of_rank = parent.is_child_of_rank || parent.rank || parent.orderly_exit;
  process().earlier_handler = parent.earlier_handler;
  process().reports_uncaught = parent.reports_uncaught;
  stop_reporting_uncaught_exceptions();
  reset_message_lock();
}

std::vector<Communicator*> live_groups() {
  const std::scoped_lock lock(process().mutex);
  return process().groups;
}

void before_exit(int status, void* /*argument*/) {
  std::optional<FailureReport> trouble;
  if (status != 0)
    trouble = FailureReport{.summary = "called exit(" + std::to_string(status) + ")."};
  for (Communicator* group : live_groups()) group->close(trouble);
  if (process().failure_status != 0) {
    std::fflush(nullptr);
    // Other libraries' exit handlers may wait for ranks that are gone.
    return force_exit(status != 0 ? status : process().failure_status.load());
  }
  if (process().orderly_exit) std::exchange(process().orderly_exit, {})();
}

[[noreturn]] void on_terminate() {
  try {
    if (const auto error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    const int status = report(error);
    for (Communicator* group : live_groups()) group->close();
    std::fflush(nullptr);
    force_exit(status);
    std::_Exit(status);  // A terminate handler may not return.
  } catch (...) {
    report(std::runtime_error("an exception of an unknown type was not caught."));
  }
  if (process().earlier_handler != nullptr) process().earlier_handler();
  std::abort();
}

}  // namespace

bool report_uncaught_exceptions() {
  const std::scoped_lock lock(process().mutex);
  if (std::exchange(process().reports_uncaught, true)) return false;
  process().earlier_handler = std::set_terminate(on_terminate);
  return true;
}

void stop_reporting_uncaught_exceptions() {
  const std::scoped_lock lock(process().mutex);
  if (std::get_terminate() != on_terminate) return;
  std::set_terminate(process().earlier_handler);
  process().reports_uncaught = false;
}

bool is_child_of_rank() { return process().is_child_of_rank; }

void close_at_exit(Communicator& communicator) {
  static std::once_flag once;
  std::call_once(once, [] { on_exit(before_exit, nullptr); });
  const std::scoped_lock lock(process().mutex);
  process().groups.push_back(&communicator);
  if (communicator.size() > 1) process().rank = communicator.rank();
}

void forget_at_exit(Communicator& communicator) {
  const std::scoped_lock lock(process().mutex);
  std::erase(process().groups, &communicator);
}

void close_groups_before_cuda_ends() {
  static std::once_flag once;
  std::call_once(once, [] { on_exit(before_exit, nullptr); });
}

void note_failure(bool bad_input) {
  // A lone rank leaves nobody behind, and its program may well recover.
  if (process().rank) process().failure_status = bad_input ? 2 : 1;
}

void note_unthrown_failure() { process().failure_status = 1; }

void at_orderly_exit(std::function<void()> action) { process().orderly_exit = std::move(action); }

void print_on_rank_zero(std::string_view text) {
  if (process().rank.value_or(0) == 0) print_lines(text);
}

bool is_bad_input(const std::exception& error) {
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr;
}

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace detail

int report(const std::exception& error) {
  using namespace detail;
  const bool bad_input = is_bad_input(error);
  const std::string message = message_of(error);
  const auto* shared = dynamic_cast<const SharedError*>(&error);
  if (shared != nullptr) {
    if (shared->print_here) print_lines(message);
  } else {
    const auto rank = process().rank;
    print_lines(rank ? from_rank(*rank, message) : message);
    for (Communicator* group : live_groups()) {
      if (group->size() == 1) continue;
      group->channel().watchdog().fail({.summary = message, .bad_input = bad_input}, false);
    }
  }
  return bad_input ? 2 : 1;
}

}  // namespace lockstep
