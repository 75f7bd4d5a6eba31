#include "summary.h"

#include <algorithm>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/io/terminal.h>

namespace lockstep::trainer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Change, step, key, from, to)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Summary, status, step, error, best_step, settings,
                                                changes, outputs, unreported, warnings)

Summary Summary::read(const std::filesystem::path& output) {
  try {
    auto summary =
        io::parse_json(io::InputFile(output / "run.json").read_all(1 << 24)).get<Summary>();
    std::erase_if(summary.outputs, [](const std::string& name) {
      return name.empty() || name.starts_with('.') || name.find('/') != std::string::npos;
    });
    return summary;
  } catch (const std::invalid_argument&) {
    return {};
  } catch (const io::Json::exception&) {
    return {};
  }
}

void Summary::add_warnings(const std::vector<std::string>& texts) {
  constexpr size_t kMost = 1000;
  constexpr size_t kLongest = 2000;
  for (const std::string& text : texts) {
    // A cut may split a character.
    const std::string cut = io::printable(text.substr(0, kLongest));
    if (warnings.size() > kMost || std::ranges::count(warnings, cut) > 0) continue;
    warnings.push_back(warnings.size() < kMost ? cut : "There are more, in the job's output.");
  }
}

void Summary::write(const std::filesystem::path& output) const {
  io::write_file(output / "run.json", io::to_text(io::Json(*this), 1) + "\n");
}

}  // namespace lockstep::trainer
