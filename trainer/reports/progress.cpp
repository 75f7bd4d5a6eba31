#include "progress.h"

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <iostream>

#include <fmt/format.h>

namespace lockstep::trainer {
namespace {

bool stdout_is_terminal() {
  if (isatty(STDOUT_FILENO) == 0) return false;
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return true;
  // Open MPI gives each rank a terminal of its own, wherever mpirun's output goes.
  std::error_code unknown;
  const std::string target =
      std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", getppid()), unknown);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

std::string describe_validation(const Record& record, const std::string& unit) {
  std::string line = fmt::format("val  step {}", record.step);
  for (const auto& [name, value] : record.values) line += fmt::format("  {} {:.4f}", name, value);
  return fmt::format("{}  ({} {})", line, record.count, unit);
}

Progress::Progress(int64_t steps, int64_t steps_per_epoch, std::string unit)
    : steps_(steps),
      steps_per_epoch_(steps_per_epoch),
      unit_(std::move(unit)),
      terminal_(stdout_is_terminal()) {}

Progress::~Progress() {
  if (line_open_) std::cout << '\n' << std::flush;
}

void Progress::say(const std::string& line) {
  std::cout << (line_open_ ? "\r\x1b[K" : "") + line + "\n" << std::flush;
  line_open_ = false;
}

void Progress::show(const Record& record) {
  if (record.split != "train") return say(describe_validation(record, unit_));
  const double seconds = record.find("step_ms").value_or(NAN) / 1000;
  const std::string line =
      fmt::format("step {}/{}  epoch {}  loss {:.4f}  {:.0f} {}/s  {} left", record.step, steps_,
                  ((record.step - 1) / steps_per_epoch_) + 1, record.mean_loss.value_or(NAN),
                  static_cast<double>(record.count) / seconds, unit_,
                  clock_time(seconds * static_cast<double>(steps_ - record.step)));
  if (!terminal_) return say(line);
  std::cout << "\r\x1b[K" + line << std::flush;
  line_open_ = true;
}

}  // namespace lockstep::trainer
