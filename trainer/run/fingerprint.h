#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

// Telling files apart by their contents. Where they lie, and when they were written, does not
// count.
namespace lockstep::trainer {

using Paths = std::vector<std::filesystem::path>;

/// The files under a folder, in order, or the one file at that path. It leaves out hidden entries,
/// Python's caches, `output`, and what the trainer records in the output of any run.
Paths files_under(const std::filesystem::path& path, const std::filesystem::path& output);

/// A checksum of all their bytes, up to 256 MiB. Beyond that it is one of their sizes, and of
/// pieces from all over them.
uint64_t fingerprint_of(const Paths& files);

/// A checksum of 256 pieces of a file.
uint64_t sampled_checksum(const std::filesystem::path& path);

/// For each file, the place of the first one with the same bytes.
std::vector<size_t> first_copies(const Paths& files);
/// `first_copies` may read every file, so a job skips it for more files than this.
inline constexpr int64_t kMostFilesCompared = 50'000;

}  // namespace lockstep::trainer
