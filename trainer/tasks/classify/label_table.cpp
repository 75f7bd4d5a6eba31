// A CSV file with a row for each image.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/data/csv.h>
#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/classify/spellings.h>
#include <lockstep/trainer/tasks/common/left_out.h>

namespace lockstep::trainer::classify {
namespace {

namespace fs = std::filesystem;

std::string folded(std::string text) {
  for (char& letter : text)
    letter = letter == ' ' ? '_' : static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text;
}

// Finds the file that a cell names: by its path from the root, or by its name at any depth, with or
// without an extension.
class FileFinder {
 public:
  explicit FileFinder(fs::path root) : root_(std::move(root)) {}

  std::vector<std::string> find(std::string name) {
    const auto is_file = [&] { return io::type_of(root_ / name) == fs::file_type::regular; };
    if (name.empty()) return {};
    if (!is_file()) std::ranges::replace(name, '\\', '/');
    if (is_file()) return {fs::path(name).lexically_normal()};
    if (!by_name_) index();
    const auto found = by_name_->find(name);
    return found == by_name_->end() ? std::vector<std::string>() : found->second;
  }

 private:
  void index() {
    by_name_.emplace();
    for (const std::string& path : data::list_images(root_.empty() ? "." : root_).images) {
      const fs::path bare = fs::path(path).replace_extension();
      for (const std::string& name :
           std::set<std::string>{bare, bare.filename(), fs::path(path).filename()})
        (*by_name_)[name].push_back(path);
    }
  }

  fs::path root_;
  std::optional<std::map<std::string, std::vector<std::string>>> by_name_;
};

class LabelTable {
 public:
  LabelTable(Context& context, const fs::path& path, const TableKeys& keys, bool needs_labels)
      : context_(context),
        needs_labels_(needs_labels),
        keeps_repeats_(keys.keeps_repeats || !needs_labels),
        rows_(data::read_csv(path)),
        images_{path, keys.root.empty() ? path.parent_path() : keys.root},
        finder_(images_.root) {
    if (!rows_.empty() && has_header(keys)) {
      header_ = rows_[0].cells;
      rows_.erase(rows_.begin());
    }
    if (rows_.empty())
      throw std::invalid_argument(path.string() +
                                  ": it names no images. Write a row of file and label for each.");
    choose_columns(keys);
  }

  ImageFiles read() {
    std::map<std::string, const data::CsvRow*> seen;
    for (const data::CsvRow& row : rows_) {
      ImageFile file{file_of(row), label_of(row)};
      if (file.path.empty()) continue;
      const data::CsvRow& first = *seen.emplace(file.path, &row).first->second;
      if (label_of(first) != file.label)
        refuse(row, fmt::format("{} is \"{}\" here, but \"{}\" in line {}. Keep one.", file.path,
                                file.label, label_of(first), first.line));
      if (&first == &row || keeps_repeats_) {
        images_.files.push_back(std::move(file));
      } else {
        left_out_.push_back(repeated_line(images_.source, row.line, first.line));
      }
    }
    if (images_.files.empty()) throw std::invalid_argument(left_out_[0]);
    leave_out(context_, left_out_);
    list_classes();
    return std::move(images_);
  }

 private:
  [[noreturn]] void refuse(const data::CsvRow& row, const std::string& fault) const {
    throw std::invalid_argument(fmt::format("{}:{}: {}", images_.source.string(), row.line, fault));
  }

  // A first row is taken for titles only if it cannot be a sample whose image is missing.
  bool has_header(const TableKeys& keys) {
    if (keys.file_column || keys.label_column) return true;
    const std::vector<std::string>& cells = rows_[0].cells;
    if (column_titled(cells, kFileTitles) == 0) return true;
    if (cells.size() <= 2 && !finder_.find(cells[0]).empty()) return false;
    if (column_titled(cells, kFileTitles) ||
        (column_titled(cells, kLabelTitles) && !fs::path(cells[0]).has_extension()))
      return true;
    refuse(rows_[0],
           fmt::format("\"{:.100}\" is neither an image in {} nor a title such as \"file\". Set "
                       "data.image_root, or data.file_column and data.label_column.",
                       cells[0], (images_.root / ".").lexically_normal().string()));
  }

  template <class Titles>
  static std::optional<size_t> column_titled(const std::vector<std::string>& cells,
                                             const Titles& titles) {
    for (const auto& title : titles) {
      const auto found = std::ranges::find(cells, title, folded);
      if (found != cells.end()) return found - cells.begin();
    }
    return {};
  }

  template <class Titles>
  std::optional<size_t> find_column(const std::string& key, const std::optional<std::string>& given,
                                    const Titles& usual) const {
    const auto column =
        given ? column_titled(header_, std::array{folded(*given)}) : column_titled(header_, usual);
    if (given && !column) refuse_columns(key);
    if (column && std::ranges::count(header_, folded(header_[*column]), folded) > 1) {
      throw std::invalid_argument(fmt::format("{}: two columns are titled \"{}\". Rename one.",
                                              images_.source.string(), header_[*column]));
    }
    return column;
  }

  [[noreturn]] void refuse_columns(const std::string& key) const {
    context_.config().refuse(
        key, fmt::format("set it to one of the columns of {}: {:.400}.", images_.source.string(),
                         fmt::format("{}", fmt::join(header_, ", "))));
  }

  void choose_columns(const TableKeys& keys) {
    const size_t columns = rows_[0].cells.size();
    auto file = find_column("data.file_column", keys.file_column, kFileTitles);
    label_column_ = find_column("data.label_column", keys.label_column, kLabelTitles);
    if (!file && columns <= 2) file = label_column_ == 0 && columns == 2 ? 1 : 0;
    if (!file) refuse_columns("data.file_column");
    file_column_ = *file;
    // The untitled first column of pandas is a row's number.
    if (!label_column_ && columns == 2 && (header_.empty() || !header_[1 - *file].empty()))
      label_column_ = 1 - *file;
    if (!label_column_ && needs_labels_) refuse_columns("data.label_column");
    if (needs_labels_ && !keys.label_column && !context_.resumes()) refuse_rival_labels();
    if (columns > 2 && label_column_) {
      context_.note(fmt::format("{} gives the files in \"{}\" and the labels in \"{}\".",
                                images_.source.string(), header_[file_column_],
                                header_[*label_column_]));
    }
  }

  // A column such as "class_name" beside "label" is harmless if it sorts the rows alike.
  void refuse_rival_labels() const {
    for (size_t column = 0; column < header_.size(); ++column) {
      if (column == file_column_ || std::ranges::count(kLabelTitles, folded(header_[column])) == 0)
        continue;
      std::map<std::string_view, std::string_view> there;
      std::map<std::string_view, std::string_view> back;
      for (const data::CsvRow& row : rows_) {
        const std::string_view own = row.cells[*label_column_];
        const std::string_view rival = row.cells[column];
        if (there.emplace(own, rival).first->second != rival ||
            back.emplace(rival, own).first->second != own)
          refuse_columns("data.label_column");
      }
    }
  }

  std::string file_of(const data::CsvRow& row) {
    const std::string& name = row.cells[file_column_];
    const std::vector<std::string> found = finder_.find(name);
    if (found.size() > 1)
      refuse(row, fmt::format("\"{}\" may be {} or {}. Give its path, or set data.image_root.",
                              name, found[0], found[1]));
    if (!found.empty()) return found[0];
    left_out_.push_back(fmt::format(
        "{}:{}: there is no image \"{:.200}\" in {}. Mend or remove this row, or set "
        "data.image_root.",
        images_.source.string(), row.line, name, (images_.root / ".").lexically_normal().string()));
    // A run resumes after a few damaged images have been removed, but not without its images.
    const int64_t allowed = std::max(std::min<int64_t>(100, (std::ssize(rows_) + 9) / 10),
                                     context_.config().get<int64_t>("data.skip_unreadable"));
    if (context_.resumes() && ++missing_ > allowed) throw std::invalid_argument(left_out_.back());
    return {};
  }

  std::string label_of(const data::CsvRow& row) const {
    std::string label = label_column_ ? row.cells[*label_column_] : "";
    if (!needs_labels_) return label;
    if (label.empty() || std::ranges::count(kGaps, label) > 0)
      refuse(row, "this image has no label. Give it one, or remove the row.");
    if (label.find('\n') != std::string::npos)
      refuse(row, "this label runs over several lines. Look for a stray quote.");
    if (whole_number(label) && label.ends_with(".0")) label.resize(label.size() - 2);
    return label;
  }

  // Numbers go in their own order, so that 10 is not the class after 1.
  void list_classes() {
    std::set<std::string> labels;
    for (const ImageFile& file : images_.files) labels.insert(file.label);
    labels.erase("");
    std::vector<std::string>& classes = images_.classes = {labels.begin(), labels.end()};
    if (std::ranges::all_of(
            classes, [](const std::string& label) { return whole_number(label).has_value(); }))
      std::ranges::stable_sort(classes, {}, whole_number);
  }

  /// What R, pandas and spreadsheets write for a value that is missing.
  static constexpr std::array kGaps{"NA",   "N/A",   "<NA>",    "nan",    "NaN",
                                    "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"};
  static constexpr std::array kFileTitles{"file",       "filename",  "file_name",  "path",
                                          "filepath",   "file_path", "image_path", "image",
                                          "image_name", "img",       "image_id",   "id"};
  static constexpr std::array kLabelTitles{"label",      "class",    "labels",
                                           "class_name", "category", "target"};

  Context& context_;
  bool needs_labels_;
  bool keeps_repeats_;
  std::vector<data::CsvRow> rows_;
  ImageFiles images_;
  FileFinder finder_;
  std::vector<std::string> header_;
  std::vector<std::string> left_out_;
  int64_t missing_ = 0;
  size_t file_column_ = 0;
  std::optional<size_t> label_column_;
};

}  // namespace

void TableKeys::declare(Keys& keys) {
  keys.add("data.image_root", &root).input().when("data.format", {"image_folder"});
  keys.add("data.file_column", &file_column).when("data.format", {"image_folder"});
  keys.add("data.label_column", &label_column).when("data.format", {"image_folder"});
  declare_keep_repeats(keys, &keeps_repeats).when("data.format", {"image_folder"});
}

ImageFiles read_label_table(Context& context, const fs::path& table, const TableKeys& keys,
                            bool needs_labels) {
  return LabelTable(context, table, keys, needs_labels).read();
}

}  // namespace lockstep::trainer::classify
