#include "outcomes.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer {
namespace {

// A spreadsheet runs a cell that starts like a formula, unless an apostrophe goes first.
std::string cell(std::string text) {
  const bool number =
      text.starts_with('-') && text.find_first_not_of("0123456789.", 1) == std::string::npos;
  if (text.find_first_of("=+-@\t\r") == 0 && !number) text.insert(0, "'");
  if (text.find_first_of(",;\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace

std::map<std::pair<int64_t, int64_t>, int64_t> Outcomes::confusion() const {
  std::map<std::pair<int64_t, int64_t>, int64_t> pairs;
  for (const Sample& sample : samples) ++pairs[{sample.label, sample.predicted}];
  return pairs;
}

std::vector<int64_t> Outcomes::counts() const {
  std::vector<int64_t> counts(classes.size());
  for (const Sample& sample : samples) ++counts.at(sample.label);
  return counts;
}

void write_predictions(const std::filesystem::path& folder, const Outcomes& outcomes) {
  std::string text = "file,class,probability\n";
  for (const auto& sample : outcomes.samples) {
    text += fmt::format("{},{},{:.6f}\n", cell(outcomes.name_of(sample.index)),
                        cell(outcomes.classes[sample.predicted]), sample.probability);
  }
  io::write_file(folder / "predictions.csv", text);
}

void write_class_tables(const std::filesystem::path& folder, const Outcomes& outcomes) {
  auto confusion = outcomes.confusion();
  std::string text = "class,predicted,count\n";
  for (const auto& [pair, count] : confusion) {
    text += fmt::format("{},{},{}\n", cell(outcomes.classes[pair.first]),
                        cell(outcomes.classes[pair.second]), count);
  }
  io::write_file(folder / "confusion.csv", text);

  const std::vector<int64_t> counts = outcomes.counts();
  text = "class,count,correct,accuracy\n";
  for (int64_t label = 0; label < std::ssize(counts); ++label) {
    const int64_t correct = confusion[{label, label}];
    text += fmt::format("{},{},{},", cell(outcomes.classes[label]), counts[label], correct);
    if (counts[label] > 0)
      text +=
          fmt::format("{:.6f}", static_cast<double>(correct) / static_cast<double>(counts[label]));
    text += '\n';
  }
  io::write_file(folder / "per_class.csv", text);
}

}  // namespace lockstep::trainer
