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

std::string text_of(const fs::path& path) {
  return io::is_there(path) ? io::InputFile(path).read_all(UINT64_MAX) : "";
}

// Takes the records that are not kept out of the lines, and returns what the events then lack.
std::string rewind(const fs::path& folder, const std::function<bool(const Record&)>& keeps) {
  std::vector<Record> kept;
  std::string lines;
  int64_t after_kept = 0;
  int64_t first_dropped = INT64_MAX;
  for (Record& record : read_metrics(folder)) {
    if (!is_from_eval(record) && keeps && !keeps(record)) {
      first_dropped = std::min(first_dropped, record.step);
      continue;
    }
    if (!is_from_eval(record)) after_kept = record.step + 1;
    lines += line_of(record);
    kept.push_back(std::move(record));
  }
  // A reader such as `tail -f` stays with the file that it opened, so that is cut where it can be.
  const std::string stored = text_of(folder / kLines);
  if (!stored.starts_with(lines)) {
    io::write_file(folder / kLines, lines);
  } else if (stored != lines) {
    fs::resize_file(folder / kLines, lines.size());
  }
  const std::string events = text_of(folder / kEvents);
  const Amendment amendment = rewind_tensorboard(events, std::min(after_kept, first_dropped), kept);
  if (amendment.intact < events.size()) fs::resize_file(folder / kEvents, amendment.intact);
  return amendment.bytes;
}

}  // namespace

std::vector<Record> read_metrics(const fs::path& folder) {
  std::vector<Record> records;
  std::istringstream lines(text_of(folder / kLines));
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
  // A training job may be appending too, so `eval` leaves the files as they are if it can.
  const std::string amendment =
      keeps || !io::is_there(folder / kEvents) ? rewind(folder, keeps) : "";
  lines_.open(path_, std::ios::app);
  events_.open(folder / kEvents, std::ios::app | std::ios::binary);
  append("", amendment);
}

void MetricsLog::write(const Record& record) { append(line_of(record), tensorboard_event(record)); }

void MetricsLog::append(const std::string& lines, const std::string& events) {
  const auto watched = io::watch(io::Access::write, path_);
  if (lines_ << lines << std::flush && events_ << events << std::flush) return;
  throw std::runtime_error("cannot write " + path_.string() + ": " + std::strerror(errno) +
                           ". Free some space, and run the same command again.");
}

}  // namespace lockstep::trainer
