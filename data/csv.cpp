#include "csv.h"

#include <iconv.h>

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::data {
namespace {

constexpr uint64_t kLargestTable = uint64_t{1} << 30;
constexpr size_t kMostCells = size_t{1} << 25;
constexpr size_t kMostColumns = 16'384;

[[noreturn]] void refuse_line(const std::filesystem::path& path, int64_t line,
                              std::string_view fault) {
  throw std::invalid_argument(fmt::format("{}:{}: {}", path.string(), line, fault));
}

// UTF-8 with "\n" at the ends of its lines.
std::string read_text(const std::filesystem::path& path) {
  std::string bytes = io::InputFile(path).read_all(kLargestTable);
  const bool wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const std::unique_ptr<void, decltype(&iconv_close)> decoder(
      iconv_open("UTF-8", wide ? "UTF-16" : "UTF-8"), iconv_close);
  std::string decoded(bytes.size() * 3 / 2, '\0');
  char* from = bytes.data();
  char* to = decoded.data();
  size_t unread = bytes.size();
  size_t room = decoded.size();
  iconv(decoder.get(), &from, &unread, &to, &room);
  decoded.resize(decoded.size() - room);

  std::string text;
  for (size_t at = decoded.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < decoded.size(); ++at) {
    if (decoded.compare(at, 2, "\r\n") != 0) text += decoded[at] == '\r' ? '\n' : decoded[at];
  }
  if (unread == 0 && text.find('\0') == std::string::npos) return text;
  refuse_line(path, 1 + std::ranges::count(text.substr(0, text.find('\0')), '\n'),
              "this is not Unicode text. In a spreadsheet, save it as \"CSV UTF-8\".");
}

std::string_view without_spaces(std::string_view cell) {
  for (size_t before = 0; before != cell.size();) {
    before = cell.size();
    for (const std::string_view space : {" ", "\t", "\xC2\xA0"}) {
      if (cell.starts_with(space)) cell.remove_prefix(space.size());
      if (cell.ends_with(space)) cell.remove_suffix(space.size());
    }
  }
  return cell;
}

class CsvReader {
 public:
  explicit CsvReader(const std::filesystem::path& path) : path_(path), text_(read_text(path)) {
    if (rest_.starts_with("sep=") && rest_.find('\n') == 5) {
      separator_ = rest_[4];
      rest_.remove_prefix(5);
      return;
    }
    // The first separator that is outside quotes.
    bool quoted = false;
    for (const char letter : rest_) {
      if (letter == '"') quoted = !quoted;
      if (quoted || std::string_view(",;\t").find(letter) == std::string_view::npos) continue;
      separator_ = letter;
      break;
    }
  }

  std::optional<CsvRow> next_row() {
    if (rest_.empty()) return {};
    CsvRow row{line_, {}};
    for (char end = separator_; end == separator_;) {
      if (row.cells.size() == kMostColumns)
        refuse_line(path_, line_, "it has more than 16,384 cells. Is it the right file?");
      row.cells.push_back(next_cell());
      end = rest_.empty() ? '\n' : rest_[0];
      rest_.remove_prefix(rest_.empty() ? 0 : 1);
    }
    ++line_;
    return row;
  }

 private:
  std::string_view take_to_end_of_cell() {
    const std::string_view cell =
        rest_.substr(0, rest_.find_first_of(std::string{separator_, '\n'}));
    rest_.remove_prefix(cell.size());
    return without_spaces(cell);
  }

  std::string next_cell() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (!rest_.starts_with('"')) return std::string(take_to_end_of_cell());
    std::string cell;
    while (rest_.starts_with('"')) {
      const size_t closing = rest_.find('"', 1);
      if (closing == std::string_view::npos)
        refuse_line(path_, line_, "a quote is not closed. Close it, or remove it.");
      cell += rest_.substr(1, closing - 1);
      rest_.remove_prefix(closing + 1);
      if (rest_.starts_with('"')) cell += '"';
    }
    if (!take_to_end_of_cell().empty())
      refuse_line(path_, line_, "text follows a closing quote. Write a quote inside a cell twice.");
    line_ += std::ranges::count(cell, '\n');
    return std::string(without_spaces(cell));
  }

  std::filesystem::path path_;
  std::string text_;
  std::string_view rest_ = text_;
  char separator_ = ',';
  int64_t line_ = 1;
};

}  // namespace

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  CsvReader reader(path);
  std::vector<CsvRow> rows;
  while (std::optional<CsvRow> row = reader.next_row()) {
    std::vector<std::string>& cells = row->cells;
    while (!cells.empty() && cells.back().empty()) cells.pop_back();
    if (cells.empty()) continue;
    const size_t columns = rows.empty() ? cells.size() : rows[0].cells.size();
    if (cells.size() > columns) {
      refuse_line(path, row->line,
                  fmt::format("it has {} cells, and the first row has {}. Put quotes around a cell "
                              "that has a separator in it.",
                              cells.size(), columns));
    }
    if (rows.size() * columns >= kMostCells)
      refuse_line(path, row->line, "the table has more than 2²⁵ cells. Drop some columns.");
    cells.resize(columns);
    rows.push_back(std::move(*row));
  }
  return rows;
}

std::string csv_line(const std::vector<std::string>& cells) {
  std::string line;
  for (const std::string& text : cells) {
    const bool number =
        text.starts_with('-') && text.find_first_not_of("0123456789.", 1) == std::string::npos;
    const bool quoted = text.find_first_of(",;\"\r\n") != std::string::npos;
    if (&text != cells.data()) line += ',';
    if (quoted) line += '"';
    if (text.find_first_of("=+-@\t\r") == 0 && !number) line += '\'';
    for (const char letter : text) line.append(letter == '"' ? 2 : 1, letter);
    if (quoted) line += '"';
  }
  return line + '\n';
}

}  // namespace lockstep::data
