#include "confusions.h"

#include <ranges>

#include <fmt/format.h>

#include <lockstep/data/csv.h>

namespace lockstep::trainer {
namespace {

constexpr size_t kLargestMatrix = 30;

void show_matrix(Report& report, const std::vector<std::string>& classes,
                 const Confusions& confusions, const std::string& unit) {
  const int64_t size = std::ssize(classes);
  const at::Tensor counts = at::zeros({size, size}, at::kLong);
  for (const auto& [pair, count] : confusions)
    counts.data_ptr<int64_t>()[(pair.first * size) + pair.second] = count;
  report.heading("Confusion matrix");
  report.paragraph(fmt::format(
      "It counts {}, with a row for each true class and a column for each prediction.", unit));
  report.confusion_matrix(classes, counts);
}

void show_commonest(Report& report, const std::vector<std::string>& classes,
                    const Confusions& confusions, const std::string& unit) {
  std::multimap<int64_t, std::pair<int64_t, int64_t>, std::greater<>> mistakes;
  for (const auto& [pair, count] : confusions) {
    if (pair.first != pair.second) mistakes.emplace(count, pair);
  }
  if (mistakes.empty()) return;
  std::vector<std::vector<std::string>> rows{{"class", "taken for", unit}};
  for (const auto& [count, pair] : std::views::take(mistakes, kLargestMatrix))
    rows.push_back({classes[pair.first], classes[pair.second], std::to_string(count)});
  report.heading("The commonest confusions");
  report.paragraph("The whole matrix is in confusion.csv.");
  report.table(rows);
}

}  // namespace

void report_confusions(Report& report, const std::vector<std::string>& classes,
                       const Confusions& confusions, const std::string& unit) {
  std::string text = "class,predicted,count\n";
  for (const auto& [pair, count] : confusions)
    text += data::csv_line({classes[pair.first], classes[pair.second], std::to_string(count)});
  report.attach("confusion.csv", text);
  (classes.size() <= kLargestMatrix ? show_matrix : show_commonest)(report, classes, confusions,
                                                                    unit);
}

}  // namespace lockstep::trainer
