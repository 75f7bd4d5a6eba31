#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <optional>

#include <lockstep/io/json.h>

namespace lockstep::trainer::language {

/// The Python process that runs tokenizers, chat templates and rewards. It starts at its first
/// call, and ends with this object. trainer/python/ has its side of the calls.
class Helper {
 public:
  Helper() = default;
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;
  ~Helper();

  /// The folder of its sources.
  static std::filesystem::path folder();

  using Seconds = std::chrono::duration<double>;
  struct Timeout {};

  /// Throws std::invalid_argument if Python blames the input, std::runtime_error for another
  /// failure, and `Timeout`.
  io::Json call(const std::string& function, const io::Json& arguments,
                std::optional<Seconds> limit = {});

 private:
  void start();
  std::string read_line(std::optional<Seconds> limit);

  pid_t process_ = 0;
  int socket_ = -1;
};

}  // namespace lockstep::trainer::language
