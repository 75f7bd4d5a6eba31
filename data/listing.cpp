#include <set>
#include <utility>

#include <fmt/format.h>

#include <lockstep/data/images.h>
#include <lockstep/data/images/decode.h>
#include <lockstep/io/errors.h>
#include <lockstep/io/file.h>

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Links are followed, so this is also what ends a loop of them.
constexpr int kDeepest = 16;

constexpr std::array kImageExtensions{".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp"};
constexpr std::array kUnsupportedExtensions{
    ".arw",    ".avif", ".cr2",  ".cr3", ".czi",  ".dcm",  ".dng", ".exr", ".fits", ".gif",
    ".hdr",    ".heic", ".heif", ".ico", ".j2k",  ".jp2",  ".jxl", ".nd2", ".nef",  ".nii",
    ".nii.gz", ".npy",  ".npz",  ".pbm", ".pfm",  ".pgm",  ".ppm", ".psd", ".raf",  ".svg",
    ".svs",    ".tga",  ".pnm",  ".pam", ".mrc",  ".nrrd", ".mha", ".mhd", ".lif",  ".jpx",
    ".pcx",    ".qoi",  ".rw2",  ".orf", ".ndpi", ".dicom"};
// Files that a picture of the same name was made from, or that go with it.
constexpr std::array kSourceExtensions{".arw", ".cr2", ".cr3", ".dng", ".nef", ".npy",
                                       ".npz", ".orf", ".psd", ".raf", ".rw2"};

template <class Extensions>
bool ends_with_any(std::string name, const Extensions& extensions) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return std::ranges::any_of(extensions, [&](const char* end) { return name.ends_with(end); });
}

// It is empty for what is no file, or may not be read.
std::string first_bytes(const fs::path& path) {
  try {
    const io::InputFile file(path);
    return file.read(0, std::min<uint64_t>(file.size(), 132));
  } catch (const std::invalid_argument&) {
    return {};
  }
}

// DICOM files often have no extension.
bool is_unsupported(const fs::path& path) {
  if (ends_with_any(path.filename(), kUnsupportedExtensions)) return true;
  const std::string start = first_bytes(path);
  return start.starts_with("GIF8") || (start.size() == 132 && start.ends_with("DICM"));
}

void scan(const fs::path& root, const std::string& prefix, int depth, Listing& listing) {
  const fs::path folder = root / prefix;
  if (depth > kDeepest) {
    throw std::invalid_argument(
        fmt::format("{}: folders nest more than {} deep. Look for a link that leads in a circle.",
                    folder.string(), kDeepest));
  }
  std::vector<std::pair<std::string, bool>> entries;
  {
    const auto watched = io::watch(io::Access::read, folder);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const bool is_folder = entry.is_symlink() ? io::type_of(entry) == fs::file_type::directory
                                                : entry.is_directory();
      entries.emplace_back(entry.path().filename(), is_folder);
    }
  }
  if (entries.empty() && depth > 0) listing.ignored.push_back(prefix);
  for (const auto& [name, is_folder] : entries) {
    const std::string path = prefix + name;
    if (name.starts_with('.') || name == "__MACOSX") {
      listing.ignored.push_back(path);
    } else if (is_folder) {
      scan(root, path + "/", depth + 1, listing);
    } else if (ends_with_any(name, kImageExtensions) || is_image(root / path)) {
      listing.images.push_back(path);
    } else {
      (is_unsupported(root / path) ? listing.unsupported : listing.ignored).push_back(path);
    }
  }
}

}  // namespace

// Cameras' raw files and whole slides are TIFF inside, but their first image is not the picture.
bool is_image(const fs::path& path) {
  if (ends_with_any(path.filename(), kImageExtensions)) return true;
  const std::string start = first_bytes(path);
  return looks_like_image(start) &&
         !(is_tiff(start) && ends_with_any(path.filename(), kUnsupportedExtensions));
}

Listing list_images(const fs::path& folder) {
  Listing listing;
  try {
    scan(folder, "", 0, listing);
  } catch (const fs::filesystem_error& error) {
    io::throw_read_error(error.path1().empty() ? folder : error.path1(), error.code().value(),
                         "Name a folder of images that you may read.");
  }
  // A camera's raw file beside its JPEG, or an array beside its picture, is no further image.
  std::set<std::string> stems;
  if (!listing.unsupported.empty()) {
    for (const std::string& path : listing.images) stems.insert(fs::path(path).replace_extension());
  }
  for (std::string& path : std::exchange(listing.unsupported, {})) {
    const bool is_beside = ends_with_any(path, kSourceExtensions) &&
                           stems.contains(fs::path(path).replace_extension());
    (is_beside ? listing.ignored : listing.unsupported).push_back(std::move(path));
  }
  for (auto* paths : {&listing.images, &listing.unsupported, &listing.ignored})
    std::ranges::sort(*paths);
  return listing;
}

}  // namespace lockstep::data
