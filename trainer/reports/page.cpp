#include "page.h"

#include <algorithm>

#include <lockstep/io/file.h>
#include <lockstep/trainer/reports/charts.h>
#include <lockstep/trainer/reports/escape.h>
#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>lockstep report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
figure { display: inline-block; margin: 0 1rem 1rem 0; width: min(30rem, 100%) }
svg text { font-size: 12px; fill: #566173 }
.picture { width: 9.5rem; vertical-align: top; font-size: .8rem; overflow-wrap: anywhere }
.picture img { width: 100%; image-rendering: pixelated }
.failed { color: #b3261e; white-space: pre-wrap }
.warnings li { color: #7a4b00; white-space: pre-wrap; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e4e8ee }
th { font-weight: 600 } th:first-child, .text { text-align: left }
.matrix thead th + th { writing-mode: vertical-rl; transform: rotate(180deg); text-align: left }
.bar { height: .9rem; background: #2563b0 }
</style>
)";

std::string status_line(const Summary& summary) {
  if (summary.status.empty()) return {};
  if (summary.status == "failed") {
    return fmt::format("<p class=\"failed\">The run failed after step {}: {}</p>\n", summary.step,
                       escape(summary.error));
  }
  return fmt::format(summary.status == "running"
                         ? fmt::runtime("<p>The run was still {} at step {}.</p>\n")
                         : fmt::runtime("<p>The run {} at step {}.</p>\n"),
                     escape(summary.status), summary.step);
}

std::string warnings_list(const Summary& summary) {
  if (summary.warnings.empty()) return {};
  std::string html = R"(<h2>Warnings</h2><ul class="warnings">)";
  for (const std::string& warning : summary.warnings) html += "<li>" + escape(warning) + "</li>\n";
  return html + "</ul>\n";
}

std::string scores_line(const std::string& title, const Record& record, const Summary& summary) {
  std::string html = fmt::format("<p>{}, over a count of {}:", escape(title), record.count);
  for (const auto& [name, value] : record.values) {
    if (summary.unreported.contains(name.starts_with("ema_") ? name.substr(4) : name)) continue;
    html += fmt::format(" &ensp;{} <b>{:.4f}</b>", escape(name), value);
  }
  return html + "</p>\n";
}

std::string validation_lines(const std::vector<Record>& records, const Summary& summary) {
  const Record* best = nullptr;
  const Record* last = nullptr;
  for (const Record& record : records) {
    if (record.split == "val") last = &record;
    if (record.split == "val" && record.step == summary.best_step) best = &record;
  }
  std::string html;
  if (best != nullptr)
    html += scores_line(fmt::format("The best validation, at step {}", best->step), *best, summary);
  if (last != best)
    html += scores_line(fmt::format("The last validation, at step {}", last->step), *last, summary);
  return html;
}

std::string settings_tables(const Summary& summary) {
  std::string html;
  if (!summary.changes.empty()) {
    html +=
        R"(<h2>Changes on resuming</h2><table><tr><th>key<th>after step<th class="text">from<th class="text">to)";
    for (const auto& [step, key, from, to] : summary.changes) {
      html += fmt::format("\n<tr><th>{}<td>{}<td class=\"text\">{}<td class=\"text\">{}",
                          escape(key), step, escape(from), escape(to));
    }
    html += "</table>\n";
  }
  html += "<h2>Settings</h2><table>";
  for (const auto& [key, value] : summary.settings) {
    if (value == "unset" || value == "[]") continue;
    html += fmt::format("\n<tr><th>{}<td class=\"text\">{}", escape(key), escape(value));
  }
  return html + "</table>\n";
}

}  // namespace

void write_report(const std::filesystem::path& folder, const Summary& summary,
                  const std::string& of_eval) {
  std::vector<Record> records;
  std::string evaluations;
  for (Record& record : read_metrics(folder)) {
    if (!is_from_eval(record)) {
      records.push_back(std::move(record));
      continue;
    }
    evaluations += scores_line(
        fmt::format("{} on {}", record.labels["weights"], record.labels["data"]), record, summary);
  }
  std::string html = kHead + fmt::format("<h1>{}</h1>\n", escape(folder.string())) +
                     status_line(summary) + validation_lines(records, summary) +
                     warnings_list(summary) + training_charts(records, summary);
  if (io::is_there(folder / kTaskSection))
    html += io::InputFile(folder / kTaskSection).read_all(1 << 28);
  if (io::is_there(folder / kValidationSection))
    html += "<h2>The last validation</h2>\n" +
            io::InputFile(folder / kValidationSection).read_all(1 << 28);
  if (!evaluations.empty()) html += "<h2>Scores from eval</h2>\n" + evaluations + of_eval;
  io::write_file(folder / "report.html", html + settings_tables(summary));
}

}  // namespace lockstep::trainer
