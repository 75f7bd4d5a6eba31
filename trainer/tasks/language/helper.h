#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>

#include <lockstep/io/json.h>

namespace lockstep::trainer::language {

/// For long work outside a step's collectives. It throws if a signal has asked the job to stop.
void stop_if_signalled();

/// The Python process that runs tokenizers, chat templates and rewards. It starts at its first
/// call. It and all that it starts end with this object, or with this process however that ends.
/// trainer/python/ has its side of the calls.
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
  using OnLine = std::function<void(std::string_view)>;

  /// Throws std::invalid_argument if Python blames the input, std::runtime_error for another
  /// failure or a signal, and `Timeout`. `on_line` gets what the function sends before its result.
  /// A call that is cut short ends the helper, and the next one starts another.
  io::Json call(const std::string& function, const io::Json& arguments,
                std::optional<Seconds> limit = {}, const OnLine& on_line = {});

 private:
  void start();
  /// Returns the exit status.
  int end();
  std::string exchange(std::string_view request, std::optional<Seconds> limit,
                       const OnLine& on_line);

  /// The helper's parent, from trainer/keeper/.
  pid_t keeper_ = 0;
  int socket_ = -1;
};

}  // namespace lockstep::trainer::language
