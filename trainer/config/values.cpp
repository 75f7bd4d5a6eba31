#include "values.h"

#include <pwd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::trainer {
namespace {

std::string trimmed(const std::string& text) {
  const size_t first = std::min(text.find_first_not_of(" \t\n"), text.size());
  return text.substr(first, text.find_last_not_of(" \t\n") + 1 - first);
}

std::string lower(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text;
}

template <class Number>
bool parse(const std::string& text, Number& number) {
  std::string digits = trimmed(text);
  if (digits.starts_with('+')) digits.erase(0, 1);
  std::erase(digits, '_');
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && end == digits.data() + digits.size();
}

}  // namespace

double to_real(const std::string& text, const Range& range) {
  double number = 0;
  if (!parse(text, number) || !std::isfinite(number)) {
    std::string pointed = text;
    std::ranges::replace(pointed, ',', '.');
    if (pointed == text || !parse(pointed, number)) {
      throw BadValue(
          fmt::format("\"{:.60}\" is not a number. Write one such as 100, 0.5 or 3e-4.", text));
    }
    throw BadValue(
        fmt::format("\"{}\" has a comma. Write {} if it is a decimal point, or else leave it out.",
                    text, pointed));
  }
  const bool too_low = range.above_least ? number <= range.least : number < range.least;
  const bool too_high = range.below_most ? number >= range.most : number > range.most;
  if (too_low) {
    throw BadValue(fmt::format("it is {}, and must be {} {}.", text,
                               range.above_least ? "above" : "at least", range.least));
  }
  if (too_high) {
    throw BadValue(fmt::format("it is {}, and must be {} {}.", text,
                               range.below_most ? "below" : "at most", range.most));
  }
  return number;
}

int64_t to_integer(const std::string& text, const Range& range) {
  const double real = to_real(text, range);
  if (int64_t exact = 0; parse(text, exact)) return exact;
  if (real != std::floor(real))
    throw BadValue(fmt::format("it is {}, and must be a whole number.", text));
  return static_cast<int64_t>(real);
}

bool to_flag(const std::string& text) {
  const std::string word = lower(trimmed(text));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  throw BadValue(fmt::format("it is \"{:.60}\", and must be true or false.", text));
}

std::string to_choice(const std::string& text, const std::vector<std::string>& choices) {
  const std::string word = lower(trimmed(text));
  const auto distance = [&](const std::string& choice) {
    return edit_distance(word, lower(choice));
  };
  std::string nearest = std::ranges::min(choices, {}, distance);
  if (distance(nearest) == 0) return nearest;
  throw BadValue(
      fmt::format("there is no choice \"{:.60}\". Did you mean \"{}\"? The choices are: {}.", text,
                  nearest, fmt::join(choices, ", ")));
}

std::filesystem::path to_path(const std::string& text) {
  if (text.empty() || text.find('\0') != std::string::npos) throw BadValue("this is not a path.");
  if (!text.starts_with('~')) return text;
  const size_t slash = std::min(text.find('/'), text.size());
  const passwd* const user = slash > 1 ? getpwnam(text.substr(1, slash - 1).c_str()) : nullptr;
  const char* home = slash == 1 ? std::getenv("HOME") : nullptr;
  if (user != nullptr) home = user->pw_dir;
  return home != nullptr ? home + text.substr(slash) : text;
}

size_t edit_distance(std::string_view from, std::string_view to) {
  from = from.substr(0, 200);
  std::vector table(from.size() + 1, std::vector<size_t>(to.size() + 1));
  for (size_t i = 0; i <= from.size(); ++i) {
    for (size_t j = 0; j <= to.size(); ++j) {
      size_t& best = table[i][j];
      best = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min({table[i - 1][j] + 1, table[i][j - 1] + 1,
                       table[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        best = std::min(best, table[i - 2][j - 2] + 1);
      }
    }
  }
  return table.back().back();
}

}  // namespace lockstep::trainer
