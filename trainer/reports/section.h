#pragma once

#include <map>

#include <lockstep/trainer/task.h>

namespace lockstep::trainer {

/// What a task's metrics have to report.
class Section final : public Report {
 public:
  Section() = default;
  explicit Section(const Task& task);

  void heading(const std::string& text) override;
  void paragraph(const std::string& text) override;
  void table(const std::vector<std::vector<std::string>>& rows) override;
  void confusion_matrix(const std::vector<std::string>& classes, const at::Tensor& counts) override;
  void pictures(const std::vector<Picture>& pictures) override;
  void attach(const std::string& name, const std::string& bytes) override { files_[name] = bytes; }

  const std::string& html() const { return html_; }
  void write_files(const std::filesystem::path& folder) const;

 private:
  std::string html_;
  std::map<std::string, std::string> files_;
};

}  // namespace lockstep::trainer
