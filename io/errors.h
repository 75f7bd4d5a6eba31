#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <stdexcept>

namespace lockstep::io {

/// Whether an errno says that the path is at fault. Any other error may pass.
inline bool is_fault_of_path(int number) {
  constexpr std::array kNumbers{ENOENT, ENOTDIR,      EISDIR, EACCES, EPERM,
                                ELOOP,  ENAMETOOLONG, ENXIO,  EEXIST, EROFS};
  return std::ranges::count(kNumbers, number) > 0;
}

/// Throws std::invalid_argument with `advice` for such a fault. Otherwise it throws
/// std::runtime_error, after which a launcher starts the job again.
[[noreturn]] inline void throw_read_error(const std::filesystem::path& path, int number,
                                          const std::string& advice = "Check the path.") {
  const std::string fault = path.string() + ": " + std::generic_category().message(number) + ". ";
  if (is_fault_of_path(number)) throw std::invalid_argument(fault + advice);
  throw std::runtime_error("cannot read " + fault +
                           "Check the disk or its network, and run the same command again.");
}

}  // namespace lockstep::io
