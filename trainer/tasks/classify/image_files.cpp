#include "image_files.h"

#include <regex>

#include <fmt/format.h>

#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/common/left_out.h>
#include <lockstep/trainer/tasks/common/split.h>

namespace lockstep::trainer::classify {
namespace {

constexpr const char* kFormats = "JPEG, PNG, WebP, TIFF or BMP";

std::string class_folder_of(const std::string& path) {
  const size_t slash = path.find('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

void refuse_lost_classes(const ImageFiles& images, const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    const std::string name = class_folder_of(path);
    if (name.empty() || std::ranges::binary_search(images.classes, name)) continue;
    throw std::invalid_argument(fmt::format(
        "{}: the class \"{}\" has only images of a format that is not read, such as {}. Convert "
        "them to {}, or remove the folder.",
        images.root.string(), name, path, kFormats));
  }
}

// Folders such as images/ and masks/ would be taken for two classes, which are easy to tell apart.
void refuse_segmentation_data(const ImageFiles& images) {
  const std::regex names(
      "(^|[^a-z])(masks?|labels?|annotations?|ann_dir|gt|gtfine|ground_?truth|segmentation(s|class)"
      "?)([^a-z]|$)",
      std::regex::icase);
  std::map<std::string, bool> folders;
  const auto is_in_mask_folder = [&](const std::string& path) {
    const auto [known, is_new] = folders.emplace(path.substr(0, path.rfind('/') + 1), false);
    if (is_new) known->second = std::regex_search(known->first, names);
    return known->second;
  };
  const auto mask = std::ranges::find_if(images.files, is_in_mask_folder, &ImageFile::path);
  if (mask == images.files.end() ||
      std::ranges::all_of(images.files, is_in_mask_folder, &ImageFile::path))
    return;
  // "mask" may also be a class of photographs, but those have many more levels of grey.
  try {
    constexpr int64_t kMostLevels = 32;
    constexpr int64_t kSide = 256;
    const at::Tensor stored = data::read_stored_pixels(images.root / mask->path).values;
    const at::Tensor rows = stored.slice(0, 0, {}, (stored.size(0) / kSide) + 1).to(at::kFloat);
    const bool is_flat = (rows.diff(1, 1) == 0).to(at::kFloat).mean().item<double>() > 0.8;
    if (!is_flat && std::get<0>(at::_unique(rows)).numel() > kMostLevels) return;
  } catch (const std::invalid_argument&) {
    return;  // Loading it will say what is wrong.
  }
  throw std::invalid_argument(fmt::format(
      "{}: this looks like segmentation data, with masks such as {}, and not like a "
      "folder for each class. Use task=segment. If these are classes, rename that folder.",
      images.root.string(), mask->path));
}

ImageFiles list_folder(Context& context, const std::filesystem::path& root, bool needs_labels) {
  data::Listing listing = data::list_images(root);
  ImageFiles images{root, root};
  for (std::string& path : listing.images) {
    std::string label = class_folder_of(path);
    images.files.push_back({std::move(path), std::move(label)});
  }
  std::ranges::stable_sort(images.files, {}, &ImageFile::label);
  for (const ImageFile& file : images.files) {
    if (!file.label.empty() && (images.classes.empty() || images.classes.back() != file.label))
      images.classes.push_back(file.label);
  }
  if (needs_labels) refuse_segmentation_data(images);
  if (needs_labels) refuse_lost_classes(images, listing.unsupported);
  if (images.files.empty())
    throw std::invalid_argument(
        fmt::format("{}: there are no {} images in it.", root.string(), kFormats));
  std::vector<std::string> left_out;
  for (const std::string& path : listing.unsupported)
    left_out.push_back(unsupported_image(root / path));
  if (needs_labels && !images.classes.empty()) {
    const auto in_classes =
        std::ranges::upper_bound(images.files, std::string(), {}, &ImageFile::label);
    for (const ImageFile& file : std::ranges::subrange(images.files.begin(), in_classes)) {
      left_out.push_back((root / file.path).string() +
                         ": this image is in no class folder. Move it into one.");
    }
    images.files.erase(images.files.begin(), in_classes);
  }
  leave_out(context, left_out);
  if (!listing.ignored.empty()) {
    context.note(fmt::format("Ignored {} hidden or stray entries in {}, such as {}.",
                             listing.ignored.size(), root.string(), listing.ignored[0]));
  }
  return images;
}

}  // namespace

ImageFiles find_images(Context& context, const std::filesystem::path& source, const TableKeys& keys,
                       bool needs_labels) {
  if (io::type_of(source) == std::filesystem::file_type::directory)
    return list_folder(context, source, needs_labels);
  if (data::is_image(source)) return {source, source.parent_path(), {{source.filename(), ""}}};
  return read_label_table(context, source, keys, needs_labels);
}

ImageFiles hold_out(Context& context, ImageFiles& images, double fraction) {
  const auto lot = [&](const ImageFile& file, uint64_t seed) {
    return Lot{io::checksum(file.path, seed), file.label, images.root / file.path};
  };
  return {images.source, images.root, split_off(context, images.files, fraction, lot),
          images.classes};
}

}  // namespace lockstep::trainer::classify
