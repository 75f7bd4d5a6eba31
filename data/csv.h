#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/export.h>

namespace lockstep::data {

struct CsvRow {
  /// Where it starts in the file, from 1.
  int64_t line;
  std::vector<std::string> cells;
};

/// Reads a table as spreadsheets save it: in UTF-8 or UTF-16, with commas, semicolons or tabs, and
/// any line ends. Blank rows and the spaces around a cell are dropped, and all rows get as many
/// cells as the first. Throws std::invalid_argument with the path and the line.
LOCKSTEP_API std::vector<CsvRow> read_csv(const std::filesystem::path& path);

/// One row with its newline. An apostrophe goes before a cell that a spreadsheet would run as a
/// formula.
LOCKSTEP_API std::string csv_line(const std::vector<std::string>& cells);

}  // namespace lockstep::data
