#pragma once

#include <filesystem>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <lockstep/lockstep.h>

namespace lockstep::test {

using ::testing::AllOf;
using ::testing::HasSubstr;
using torch::Tensor;

/// The group of all the rank tests.
const ProcessGroup& group();
inline int rank() { return group().rank(); }
inline int ranks() { return group().size(); }

/// A new folder that all ranks share. It goes when the tests end.
std::filesystem::path scratch_folder();

inline std::filesystem::path reference_file(const std::string& name) {
  const char* const folder = std::getenv("LOCKSTEP_REFERENCE");
  return std::filesystem::path(folder != nullptr ? folder : "tests/reference") / name;
}

/// max |error| ≤ tolerance · max |expected| + floor
inline ::testing::AssertionResult close(const Tensor& found, const Tensor& expected,
                                        double tolerance = 1e-5, double floor = 0) {
  if (!found.defined() || !expected.defined()) {
    if (found.defined() == expected.defined()) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << (found.defined() ? "defined" : "undefined");
  }
  if (found.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << c10::str(found.sizes(), " is not ", expected.sizes());
  }
  if (found.numel() == 0) return ::testing::AssertionSuccess();
  const Tensor reference = expected.to_dense().to(torch::kCPU, torch::kDouble);
  const auto error = (found.to(torch::kCPU, torch::kDouble) - reference).abs().max().item<double>();
  const auto size = reference.abs().max().item<double>();
  if (error <= (tolerance * size) + floor) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " of " << size;
}

/// The message of what `work` throws.
inline std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// Collects what the library logs while it lives.
class CapturedLog {
 public:
  CapturedLog() = default;
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() { set_log_handler(earlier_); }

  /// How many messages have these words.
  int64_t count(std::string_view words) const {
    return std::ranges::count_if(
        *messages_, [&](const std::string& each) { return each.find(words) != each.npos; });
  }

 private:
  std::shared_ptr<std::vector<std::string>> messages_ =
      std::make_shared<std::vector<std::string>>();
  LogHandler earlier_ = set_log_handler(
      [messages = messages_](std::string_view lines) { messages->emplace_back(lines); });
};

}  // namespace lockstep::test
