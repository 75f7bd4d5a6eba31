#pragma once

#include <chrono>

#include <lockstep/trainer/tasks/language/text_data.h>

namespace lockstep::trainer::language {

/// The new tokens, by sample.
using Completions = std::map<int64_t, std::vector<int64_t>>;

/// The output's generations.jsonl. It only ever grows by the next answers in order, so however a
/// job ends, the same job can go on from the file's last whole line.
class Generations {
 public:
  /// `job` is all that the answers depend on, beside the prompts in `data.val`. Answers that were
  /// made for another job or other prompts are moved aside.
  Generations(Context& context, const TextData& data, const std::string& job);

  /// The first sample that has no answer yet.
  int64_t next_sample() const { return next_sample_; }
  /// They are on the disk when it returns. It reports the progress now and then.
  void append(const Completions& completions);
  std::string summary() const;

 private:
  using Clock = std::chrono::steady_clock;

  void open_file();
  bool find_end();
  void move_aside();
  void report_progress();

  Context& context_;
  const TextData& data_;
  std::filesystem::path path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_{nullptr, &std::fclose};
  int64_t next_sample_ = 0;
  int64_t lines_ = 0;
  int64_t resumed_at_ = 0;
  Clock::time_point began_ = Clock::now();
  Clock::time_point next_report_ = began_;
};

}  // namespace lockstep::trainer::language
