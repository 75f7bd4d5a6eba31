#pragma once

#include <lockstep/trainer/reports/summary.h>

namespace lockstep::trainer {

/// Training writes the tables and the HTML of its metrics into this folder, where `eval` does not.
inline constexpr const char* kValidationFolder = "validation";
inline constexpr const char* kValidationSection = "validation/section.html";
/// The HTML of the task's own part.
inline constexpr const char* kTaskSection = "validation/task.html";

/// Writes report.html from the folder's metrics: one file without scripts, that loads nothing.
/// `of_eval` is the HTML of the metrics of the latest `eval`.
void write_report(const std::filesystem::path& folder, const Summary& summary,
                  const std::string& of_eval = {});

}  // namespace lockstep::trainer
