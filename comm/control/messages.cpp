#include "messages.h"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include <lockstep/comm/errors.h>
#include <lockstep/comm/frontend.h>
#include <lockstep/io/terminal.h>

namespace lockstep {
namespace {

struct Handlers {
  std::recursive_mutex mutex;  // A log handler may itself call `report`.
  LogHandler log;
  ExitHandler exit;
  detail::Wording wording;
  detail::Locator locator;
};

// Never destroyed, since it is used while the process exits.
Handlers& handlers() {
  static auto* const instance = new Handlers;
  return *instance;
}

}  // namespace

LogHandler set_log_handler(LogHandler handler) {
  const std::scoped_lock lock(handlers().mutex);
  return std::exchange(handlers().log, std::move(handler));
}

ExitHandler set_exit_handler(ExitHandler handler) {
  const std::scoped_lock lock(handlers().mutex);
  return std::exchange(handlers().exit, std::move(handler));
}

void detail::set_wording(Wording wording) {
  const std::scoped_lock lock(handlers().mutex);
  handlers().wording = std::move(wording);
}

std::string detail::reworded(std::string text) {
  const std::scoped_lock lock(handlers().mutex);
  for (const auto& [phrase, replacement] : handlers().wording) {
    for (size_t at = 0; (at = text.find(phrase, at)) != std::string::npos; at += replacement.size())
      text.replace(at, phrase.size(), replacement);
  }
  return text;
}

void detail::set_locator(Locator locator) {
  const std::scoped_lock lock(handlers().mutex);
  handlers().locator = std::move(locator);
}

std::string detail::users_line() {
  const std::scoped_lock lock(handlers().mutex);
  return handlers().locator ? handlers().locator() : "";
}

std::string detail::from_rank(int rank, std::string_view text) {
  if (text.starts_with("[rank ")) return std::string(text);
  return "[rank " + std::to_string(rank) + "] " + std::string(text);
}

void detail::print_lines(std::string_view text) {
  std::string lines = io::printable(reworded(std::string(text)));
  if (!lines.ends_with('\n')) lines += '\n';
  const std::scoped_lock lock(handlers().mutex);
  if (handlers().log) return handlers().log(lines);
  std::fwrite(lines.data(), 1, lines.size(), stderr);
}

void detail::force_exit(int status) {
  std::unique_lock lock(handlers().mutex);
  const ExitHandler handler = handlers().exit;
  lock.unlock();
  if (handler) return handler(status);
  std::fflush(stdout);
  std::_Exit(status);
}

void detail::reset_message_lock() { std::construct_at(&handlers().mutex); }

}  // namespace lockstep
