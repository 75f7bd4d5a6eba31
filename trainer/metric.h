#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>

namespace lockstep::trainer {

/// Values by name, in the order in which they are shown.
using Scores = std::vector<std::pair<std::string, double>>;

struct Picture {
  /// [1 or 3, height, width], from 0 to 1. A large one is scaled down.
  at::Tensor image;
  std::string caption;
};

/// A part of report.html. All text is shown as text. lockstep implements it.
class LOCKSTEP_API Report {
 public:
  virtual ~Report() = default;

  virtual void heading(const std::string& text) = 0;
  virtual void paragraph(const std::string& text) = 0;
  /// The first row has the columns' titles.
  virtual void table(const std::vector<std::vector<std::string>>& rows) = 0;
  /// `counts` is [classes, classes], with a row for each true class.
  virtual void confusion_matrix(const std::vector<std::string>& classes,
                                const at::Tensor& counts) = 0;
  /// Side by side.
  virtual void pictures(const std::vector<Picture>& pictures) = 0;
  /// Writes a file of that name, such as a CSV table, beside the report. A metric's files from
  /// training go into `validation/`.
  virtual void attach(const std::string& name, const std::string& bytes) = 0;
};

/// Scores of a validation that are no plain means, such as an F1. Its task feeds it from `loss`,
/// through methods of your own.
class LOCKSTEP_API Metric {
 public:
  virtual ~Metric() = default;

  /// Before each validation.
  virtual void reset() = 0;
  /// Collective, after it. The scores must be the same on all ranks.
  virtual Scores compute(const ProcessGroup& group) = 0;
  /// On rank 0, after `compute`.
  virtual void report(Report& /*report*/) const {}
};

}  // namespace lockstep::trainer
