#include "terminal.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <sstream>
#include <utility>

#include <lockstep/io/terminal.h>

namespace lockstep::trainer {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";
constexpr std::string_view kWarning = "warning: ";

// Open MPI gives each rank a terminal of its own, and passes on only whole lines from it.
bool can_redraw() {
  return isatty(STDOUT_FILENO) != 0 && std::getenv("OMPI_COMM_WORLD_RANK") == nullptr;
}

}  // namespace

Terminal::Terminal() : redraws_(can_redraw()) {
  // The library's threads must not call the new handler before the earlier one is known.
  earlier_handler_ = set_log_handler({});
  set_log_handler([this](std::string_view lines) { log(lines); });
}

Terminal::~Terminal() {
  set_log_handler(earlier_handler_);
  if (shows_status_) std::cout << '\n' << std::flush;
}

void Terminal::say(std::string_view line) {
  const std::string text = io::printable(line) + "\n";
  keep_warnings(text);
  std::cout << (shows_status_.exchange(false) ? kEraseLine : "") + text << std::flush;
}

void Terminal::log(std::string_view line) {
  const std::string text = io::printable(line) + (line.ends_with('\n') ? "" : "\n");
  keep_warnings(text);
  if (earlier_handler_) return earlier_handler_(text);
  const bool follows_status = isatty(STDERR_FILENO) != 0 && shows_status_.exchange(false);
  std::cerr << (follows_status ? "\n" : "") + text;
}

void Terminal::show_status(std::string_view line) {
  if (!redraws_) return say(line);
  std::cout << kEraseLine + io::printable(line) << std::flush;
  shows_status_ = true;
}

std::vector<std::string> Terminal::take_warnings() {
  const std::scoped_lock lock(warnings_mutex_);
  return std::exchange(warnings_, {});
}

void Terminal::keep_warnings(const std::string& lines) {
  const std::scoped_lock lock(warnings_mutex_);
  std::istringstream stream(lines);
  bool in_warning = false;
  for (std::string line; std::getline(stream, line);) {
    if (in_warning && line.starts_with(' ')) {
      warnings_.back() += "\n" + line;
      continue;
    }
    const size_t start = line.starts_with("[rank ") ? line.find(' ', line.find(']')) + 1 : 0;
    in_warning = line.compare(start, kWarning.size(), kWarning) == 0;
    if (in_warning) warnings_.push_back(line.erase(start, kWarning.size()));
  }
}

}  // namespace lockstep::trainer
