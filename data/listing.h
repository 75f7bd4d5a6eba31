#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep::data {

/// The images under a folder.
struct Listing {
  struct File {
    std::string path;  // from the root
    int folder;        // an index into `folders`, or -1 for a file in the root itself
  };

  std::filesystem::path root;
  /// The root's folders that hold images, in bytewise order.
  std::vector<std::string> folders;
  /// By folder, then in bytewise order.
  std::vector<File> files;
  /// Hidden files and folders, files that are not images, and folders without any.
  int64_t ignored = 0;
  std::string first_ignored;
};

/// A file counts as an image by its extension, in any case, or else by its first bytes.
/// With `by_class`, an image that lies loose beside class folders is a stray, and is ignored.
Listing list_images(const std::filesystem::path& root, bool by_class);

}  // namespace lockstep::data
