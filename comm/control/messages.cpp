#include "messages.h"

#include <cstdio>

namespace lockstep::detail {

std::string from_rank(int rank, std::string_view text) {
  if (text.starts_with("[rank ")) return std::string(text);
  return "[rank " + std::to_string(rank) + "] " + std::string(text);
}

void print_lines(std::string_view text) {
  std::string lines(text);
  if (!lines.ends_with('\n')) lines += '\n';
  std::fwrite(lines.data(), 1, lines.size(), stderr);
}

}  // namespace lockstep::detail
