#include "listing.h"

#include <fstream>
#include <span>

#include <fmt/format.h>

#include <lockstep/data/images/decode.h>

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Links are followed, so this is also what ends a loop of them.
constexpr int kDeepest = 16;

bool is_image(const fs::directory_entry& entry, const std::string& name) {
  std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (extension == ".jpg" || extension == ".jpeg" || extension == ".png" || extension == ".webp") {
    return true;
  }
  std::error_code unreadable;
  if (!entry.is_regular_file(unreadable)) return false;
  std::string start(16, '\0');
  std::ifstream(entry.path(), std::ios::binary).read(start.data(), std::ssize(start));
  return looks_like_image(start);
}

void ignore(Listing& listing, const std::string& path) {
  if (listing.ignored++ == 0 || path < listing.first_ignored) listing.first_ignored = path;
}

// Returns the folders in it, and adds the images in it.
std::vector<std::string> scan(Listing& listing, const std::string& prefix, int folder) {
  std::vector<std::string> folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(listing.root / prefix)) {
    const std::string name = entry.path().filename();
    std::error_code broken_link;
    const bool hidden = name.starts_with('.') || name == "__MACOSX";
    if (!hidden && entry.is_directory(broken_link)) {
      folders.push_back(name);
    } else if (!hidden && is_image(entry, name)) {
      listing.files.push_back({prefix + name, folder});
    } else {
      ignore(listing, prefix + name);
    }
  }
  std::ranges::sort(folders);
  return folders;
}

void descend(Listing& listing, const std::string& prefix, int folder, int depth) {
  if (depth > kDeepest) {
    throw std::invalid_argument(
        fmt::format("{}: folders nest more than {} deep. Look for a link that leads in a circle.",
                    (listing.root / prefix).string(), kDeepest));
  }
  for (const std::string& name : scan(listing, prefix, folder)) {
    descend(listing, prefix + name + "/", folder, depth + 1);
  }
}

}  // namespace

Listing list_images(const fs::path& root, bool by_class) {
  Listing listing{.root = root};
  try {
    const auto sort_from = [&](size_t first) {
      std::ranges::sort(std::span(listing.files).subspan(first), {}, &Listing::File::path);
    };
    const std::vector<std::string> folders = scan(listing, "", -1);
    sort_from(0);
    for (const std::string& name : folders) {
      const size_t before = listing.files.size();
      descend(listing, name + "/", static_cast<int>(listing.folders.size()), 1);
      sort_from(before);
      listing.files.size() > before ? listing.folders.push_back(name) : ignore(listing, name + "/");
    }
  } catch (const fs::filesystem_error& error) {
    throw std::invalid_argument(fmt::format("{}: {}. Name a folder of images that you may read.",
                                            error.path1().string(), error.code().message()));
  }
  if (by_class && !listing.folders.empty()) {
    const auto classed = std::ranges::find(listing.files, 0, &Listing::File::folder);
    std::for_each(listing.files.begin(), classed, [&](auto& file) { ignore(listing, file.path); });
    listing.files.erase(listing.files.begin(), classed);
  }
  if (listing.files.empty()) {
    throw std::invalid_argument(
        fmt::format("{}: there are no JPEG, PNG or WebP images in it.", root.string()));
  }
  return listing;
}

}  // namespace lockstep::data
