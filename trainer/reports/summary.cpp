#include "summary.h"

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::trainer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Change, step, key, from, to)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Summary, status, step, error, best_step, settings,
                                                changes, outputs, unreported)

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

void Summary::write(const std::filesystem::path& output) const {
  io::write_file(output / "run.json", io::to_text(io::Json(*this), 1) + "\n");
}

}  // namespace lockstep::trainer
