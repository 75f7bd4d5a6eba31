#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <stdexcept>

namespace lockstep::io {

/// Throws std::invalid_argument with `advice` if the path is at fault. Any other error may pass, so
/// it is a std::runtime_error, after which a launcher starts the job again.
[[noreturn]] inline void throw_read_error(const std::filesystem::path& path, int number,
                                          const std::string& advice = "Check the path.") {
  constexpr std::array kOfThePath{ENOENT, ENOTDIR, EISDIR,       EACCES,
                                  EPERM,  ELOOP,   ENAMETOOLONG, ENXIO};
  const std::string fault = path.string() + ": " + std::generic_category().message(number) + ". ";
  if (std::ranges::count(kOfThePath, number) > 0) throw std::invalid_argument(fault + advice);
  throw std::runtime_error("cannot read " + fault +
                           "Check the disk or its network, and run the same command again.");
}

}  // namespace lockstep::io
