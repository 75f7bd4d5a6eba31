#include "fingerprint.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include <lockstep/io/file.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kPieceBytes = 4096;

bool is_record_of_run(const fs::path& name) {
  const std::set<fs::path> extensions{".jsonl", ".html", ".csv", ".lockstep"};
  return name == "run.json" || name == "trace.json" || extensions.contains(name.extension());
}

void add_files(const fs::path& folder, const fs::path& output, std::set<fs::path>& seen,
               Paths& files) {
  std::error_code unreadable;
  if (!seen.insert(fs::canonical(folder, unreadable)).second) return;
  const bool is_run = io::is_there(folder / "run.json") && io::is_there(folder / "metrics.jsonl");
  const std::set<fs::directory_entry> entries(fs::directory_iterator(folder, unreadable), {});
  for (const fs::directory_entry& entry : entries) {
    const fs::path name = entry.path().filename();
    if (name.string().starts_with('.') || name == "__pycache__") continue;
    if (entry.is_regular_file(unreadable)) {
      if (!is_run || !is_record_of_run(name)) files.push_back(entry);
    } else if (!is_run && entry.is_directory(unreadable) &&
               !fs::equivalent(entry, output, unreadable)) {
      add_files(entry, output, seen, files);
    }
  }
}

// A file that cannot be read is left to whoever needs it, who will say what is wrong.
std::optional<uint64_t> unless_unreadable(const auto& read) {
  try {
    return read();
  } catch (const std::invalid_argument&) {
    return {};
  }
}

}  // namespace

Paths files_under(const fs::path& path, const fs::path& output) {
  const auto watched = io::watch(io::Access::read, path);
  const fs::file_type type = io::type_of(path);
  if (type == fs::file_type::regular) return {path};
  Paths files;
  std::set<fs::path> seen;
  if (type == fs::file_type::directory) add_files(path, output, seen, files);
  return files;
}

uint64_t sampled_checksum(const fs::path& path) {
  constexpr uint64_t kPieces = 256;
  const io::InputFile file(path);
  uint64_t sum = 0;
  for (uint64_t at = 0; at < file.size(); at += std::max(file.size() / kPieces, kPieceBytes))
    sum = io::checksum(file.read(at, std::min(kPieceBytes, file.size() - at)), sum);
  return sum;
}

uint64_t fingerprint_of(const Paths& files) {
  constexpr uint64_t kMostBytes = 1 << 28;
  // Opening a file takes about as long as reading this much.
  constexpr uint64_t kBytesOfOpening = 1 << 14;
  constexpr size_t kMostSampled = 256;
  std::vector<uint64_t> values;
  uint64_t cost = 0;
  for (const fs::path& path : files) {
    values.push_back(unless_unreadable([&] { return io::InputFile(path).size(); }).value_or(0));
    cost += values.back() + kBytesOfOpening;
  }
  const bool reads_all = cost <= kMostBytes;
  const size_t stride = reads_all ? 1 : (files.size() + kMostSampled - 1) / kMostSampled;
  for (size_t index = 0; index < files.size(); index += stride) {
    const bool whole =
        reads_all || values[index] <= kMostBytes / std::min(files.size(), kMostSampled);
    const auto read = [&] {
      return whole ? io::InputFile(files[index]).checksum() : sampled_checksum(files[index]);
    };
    values.push_back(unless_unreadable(read).value_or(0));
  }
  return io::checksum(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(uint64_t)});
}

std::vector<size_t> first_copies(const Paths& files) {
  std::vector<size_t> first(files.size());
  std::iota(first.begin(), first.end(), 0);
  // Only files that agree in their size and in a piece from the middle are read whole.
  std::map<uint64_t, std::vector<size_t>> alike;
  for (size_t index = 0; index < files.size(); ++index) {
    const auto glance = unless_unreadable([&] {
      const io::InputFile file(files[index]);
      const uint64_t middle = file.size() / 2;
      return io::checksum(file.read(middle, std::min(kPieceBytes, middle)), file.size());
    });
    if (glance) alike[*glance].push_back(index);
  }
  for (const auto& [glance, places] : alike) {
    if (places.size() == 1) continue;
    std::map<uint64_t, size_t> by_checksum;
    for (const size_t index : places)
      first[index] =
          by_checksum.emplace(io::InputFile(files[index]).checksum(), index).first->second;
  }
  return first;
}

}  // namespace lockstep::trainer
