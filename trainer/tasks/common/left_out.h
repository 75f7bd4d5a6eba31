#pragma once

#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

/// Counts the files and rows that a data set cannot use against `data.skip_unreadable`, and throws
/// if they are too many. Each fault names one, with its cause and its remedy. A run that resumes
/// has its samples already, so it goes on.
void leave_out(Context& context, const std::vector<std::string>& faults);

/// The fault of a file that looks like an image of another format.
std::string unsupported_image(const std::filesystem::path& path);

/// `data.keep_repeats`, which lets a sample that is listed several times count that often.
inline Key declare_keep_repeats(Keys& keys, bool* keeps) {
  return keys.add("data.keep_repeats", keeps).formerly("true");
}

/// The fault of a line that lists a sample again.
std::string repeated_line(const std::filesystem::path& list, int64_t line, int64_t first);

}  // namespace lockstep::trainer
