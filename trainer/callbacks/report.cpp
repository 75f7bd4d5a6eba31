#include "report.h"

#include <lockstep/io/file.h>
#include <lockstep/trainer/reports/page.h>
#include <lockstep/trainer/reports/section.h>
#include <lockstep/trainer/run/gather_lines.h>
#include <lockstep/trainer/run/output_folder.h>

namespace lockstep::trainer {

void ValidationTables::on_validation_end(Loop& loop, Record& /*record*/) {
  if (loop.task().metrics.empty()) return;
  run_.on_rank_zero([&] {
    const std::filesystem::path& output = run_.settings.output;
    const Section section(loop.task());
    io::create_folder(output / kValidationFolder);
    section.write_files(output / kValidationFolder);
    if (!section.html().empty()) io::write_file(output / kValidationSection, section.html());
  });
}

void ReportWriter::on_train_start(Loop& loop) {
  run_.on_rank_zero([&] {
    const Summary earlier = Summary::read(run_.settings.output);
    summary_ = {.status = "running",
                .settings = run_.config().all(),
                .changes = earlier.changes,
                .outputs = loop.task().outputs,
                .unreported = loop.task().unreported};
    // What an attempt changed is lost with it, unless it got as far as a checkpoint.
    std::erase_if(summary_->changes,
                  [&](const Change& change) { return change.step >= loop.step(); });
    for (const Change& change : changes_) summary_->changes.emplace_back(change).step = loop.step();
    if (run_.resumes()) summary_->warnings = earlier.warnings;
  });
  keep_warnings();
  run_.on_rank_zero([&] { write(loop.step()); });
  next_write_ = {};
}

void ReportWriter::on_log(Loop& loop, const Record& /*record*/) {
  keep_warnings();
  if (!summary_ || Clock::now() < next_write_) return;
  const auto began = Clock::now();
  write(loop.step());
  // The other ranks wait meanwhile, so this takes about a thousandth of a long run's time. The
  // quicker of two writes counts, or one stall of the disk would halt the report for hours.
  const Clock::duration took = Clock::now() - began;
  next_write_ =
      began + std::max<Clock::duration>(std::chrono::seconds(5), 1000 * std::min(took, last_took_));
  last_took_ = took;
}

void ReportWriter::on_train_end(Loop& /*loop*/) { keep_warnings(); }

void ReportWriter::on_exit(Loop& loop, Ending ending, const std::string& error) {
  if (!summary_) return;
  // The other ranks may be gone.
  summary_->add_warnings(run_.job.terminal.take_warnings());
  constexpr std::array kStatuses{"finished", "stopped", "failed"};
  summary_->status = kStatuses.at(static_cast<size_t>(ending));
  summary_->error = error;
  try {
    write(loop.step());
  } catch (const std::exception&) {
    // The run's own error is the one to tell of.
    if (ending != Ending::failed) throw;
  }
}

void ReportWriter::keep_warnings() {
  const std::vector<std::string> warnings =
      gather_lines(run_.group(), run_.job.terminal.take_warnings());
  if (summary_) summary_->add_warnings(warnings);
}

void ReportWriter::write(int64_t step) {
  const std::filesystem::path& output = run_.settings.output;
  summary_->step = step;
  if (!summary_->outputs.empty())
    summary_->best_step = step_of_weights(output / "best" / summary_->outputs[0]);
  Section of_task;
  run_.task->report(of_task);
  of_task.write_files(output);
  if (!of_task.html().empty()) {
    io::create_folder(output / kValidationFolder);
    io::write_file(output / kTaskSection, of_task.html());
  }
  write_report(output, *summary_);
  summary_->write(output);
}

}  // namespace lockstep::trainer
