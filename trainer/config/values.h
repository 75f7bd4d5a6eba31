#pragma once

#include <stdexcept>

#include <lockstep/trainer/config.h>

// Text to values, as people write them. yaml-cpp's own conversions turn 010 into 8, and fail on
// 1e5.
namespace lockstep::trainer {

/// What is wrong with a value. The caller adds the key and where it stands.
struct BadValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using detail::Range;

double to_real(const std::string& text, const Range& range);
int64_t to_integer(const std::string& text, const Range& range);
bool to_flag(const std::string& text);
/// In any case of letters.
std::string to_choice(const std::string& text, const std::vector<std::string>& choices);
/// A leading "~" is the home folder.
std::filesystem::path to_path(const std::string& text);

/// The number of letters to add, drop, change or swap to get from one to the other.
size_t edit_distance(std::string_view from, std::string_view to);

}  // namespace lockstep::trainer
