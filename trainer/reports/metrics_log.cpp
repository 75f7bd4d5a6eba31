#include "metrics_log.h"

#include <cmath>
#include <cstring>
#include <sstream>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/reports/tensorboard.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;
using Line = nlohmann::ordered_json;

constexpr const char* kLines = "metrics.jsonl";
constexpr const char* kEvents = "events.out.tfevents.lockstep";

std::string line_of(const Record& record) {
  Line line{
      {"split", record.split}, {"step", record.step}, {"loss", nullptr}, {"count", record.count}};
  for (const auto& [name, value] : record.values) line[name] = value;
  for (const auto& [name, text] : record.labels) line[name] = text;
  return io::to_text(line) + "\n";
}

}  // namespace

std::vector<Record> read_metrics(const fs::path& folder) {
  std::vector<Record> records;
  if (!io::is_there(folder / kLines)) return records;
  std::istringstream lines(io::InputFile(folder / kLines).read_all(UINT64_MAX));
  for (std::string text; std::getline(lines, text);) {
    // A kill may have torn the last line.
    Line line = Line::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.is_object() || !line["split"].is_string() || !line["step"].is_number() ||
        !line["count"].is_number())
      continue;
    Record& record = records.emplace_back(Record{line["split"], line["step"], line["count"]});
    for (const auto& [name, value] : line.items()) {
      if (name == "split" || name == "step" || name == "count") continue;
      if (value.is_string()) {
        record.labels[name] = value;
      } else {
        record.values.emplace_back(name, value.is_number() ? value.get<double>() : NAN);
      }
    }
  }
  return records;
}

MetricsLog::MetricsLog(const fs::path& folder, const std::function<bool(const Record&)>& keeps)
    : path_(folder / kLines) {
  const auto watched = io::watch(io::Access::write, path_);
  // A training job may be appending too, so the files are replaced only if they have to be.
  if (keeps || !io::is_there(folder / kEvents)) {
    std::string lines;
    std::string events = tensorboard_header();
    for (const Record& record : read_metrics(folder)) {
      if (keeps && !is_from_eval(record) && !keeps(record)) continue;
      lines += line_of(record);
      events += tensorboard_event(record);
    }
    io::write_file(path_, lines);
    io::write_file(folder / kEvents, events);
  }
  lines_.open(path_, std::ios::app);
  events_.open(folder / kEvents, std::ios::app | std::ios::binary);
}

void MetricsLog::write(const Record& record) {
  const auto watched = io::watch(io::Access::write, path_);
  if (lines_ << line_of(record) << std::flush && events_ << tensorboard_event(record) << std::flush)
    return;
  throw std::runtime_error("cannot write " + path_.string() + ": " + std::strerror(errno) +
                           ". Free some space, and run the same command again.");
}

}  // namespace lockstep::trainer
