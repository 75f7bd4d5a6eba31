#include "left_out.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::trainer {

void leave_out(Context& context, const std::vector<std::string>& faults) {
  if (faults.empty()) return;
  if (context.command() == Command::check) context.note(fmt::to_string(fmt::join(faults, "\n")));
  const auto allowed = context.config().get<int64_t>("data.skip_unreadable");
  if (std::ssize(faults) > allowed && !context.resumes()) {
    context.config().refuse(
        "data.skip_unreadable",
        fmt::format("{} To go on without the {} such files and rows, set this key to that number. "
                    "`trainer check` lists them all.",
                    faults[0], faults.size()));
  }
  context.note(
      fmt::format("warning: {} files and rows are left out, such as {}", faults.size(), faults[0]));
}

std::string unsupported_image(const std::filesystem::path& path) {
  return path.string() + ": this format is not read. Convert it to PNG, TIFF, JPEG, WebP or BMP.";
}

std::string repeated_line(const std::filesystem::path& list, int64_t line, int64_t first) {
  return fmt::format("{}:{}: it repeats line {}. Remove it, or set data.keep_repeats.",
                     list.string(), line, first);
}

}  // namespace lockstep::trainer
