#include "progress.h"

#include <cmath>

#include <fmt/format.h>

namespace lockstep::trainer {
namespace {

// A slow run gets two significant digits, and so never shows 0.
std::string rate(double per_second) {
  return per_second < 10 ? fmt::format("{:.2g}", per_second) : fmt::format("{:.0f}", per_second);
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

std::string describe_step(const Record& record, int64_t steps, int64_t steps_per_epoch,
                          const std::string& unit) {
  const double seconds = record.find("step_ms").value_or(NAN) / 1000;
  return fmt::format("step {}/{}  epoch {}  loss {:.4f}  {} {}/s  {} left", record.step, steps,
                     ((record.step - 1) / steps_per_epoch) + 1, record.mean_loss.value_or(NAN),
                     rate(static_cast<double>(record.count) / seconds), unit,
                     clock_time(seconds * static_cast<double>(steps - record.step)));
}

}  // namespace lockstep::trainer
