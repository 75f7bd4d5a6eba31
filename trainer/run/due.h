#pragma once

#include <sstream>

#include <lockstep/core/archive.h>
#include <lockstep/trainer/record.h>

namespace lockstep::trainer {

/// What is still to be done for the step that has been taken last. A checkpoint holds it, so that a
/// resumed run catches up.
struct Due {
  /// The callbacks' `on_step_end`, and with a `record` their `on_log`.
  bool callbacks = false;
  std::optional<Record> record;
  bool validation = false;
  /// The end of the run, which a callback has asked for.
  bool finish = false;

  bool any_work() const { return callbacks || validation; }

  /// Whether a line of the log stands, in a run that resumes from `step`.
  bool is_past(const Record& line, int64_t step) const {
    if (line.step != step) return line.step < step;
    return !callbacks && !(validation && line.split == "val");
  }

  // Older checkpoints lack these fields.
  void checkpoint(Archive& archive) {
    for (const auto& [name, flag] :
         {std::pair{"callbacks_due", &callbacks}, std::pair{"validation_due", &validation},
          std::pair{"finish_due", &finish}}) {
      if (!archive.loading() || archive.has(name)) archive.field(name, *flag);
    }
    if (archive.loading() ? archive.has("record") : record.has_value()) transfer_record(archive);
  }

 private:
  void transfer_record(Archive& archive) {
    if (!record) record = Record{.split = "train"};
    std::string names;
    std::vector<double> values;
    for (const auto& [name, value] : std::exchange(record->values, {})) {
      names += name + '\0';
      values.push_back(value);
    }
    archive.field("record/step", record->step);
    archive.field("record/count", record->count);
    archive.field("record/names", names);
    archive.field("record/values", values);
    std::istringstream list(names);
    for (const double value : values)
      std::getline(list, record->values.emplace_back("", value).first, '\0');
  }
};

}  // namespace lockstep::trainer
