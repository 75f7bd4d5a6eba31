#pragma once

#include <optional>

#include <lockstep/trainer/reports/outcomes.h>

namespace lockstep::trainer {

/// Writes report.html from the folder's metrics: one file without scripts, that loads nothing.
void write_report(const std::filesystem::path& folder,
                  const std::map<std::string, std::string>& settings,
                  const std::optional<Outcomes>& outcomes);

}  // namespace lockstep::trainer
