#include "image_files.h"

#include <regex>

#include <fmt/format.h>

#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/common/split.h>

namespace lockstep::trainer::classify {
namespace {

constexpr const char* kFormats = "JPEG, PNG, WebP, TIFF or BMP";

std::string class_folder_of(const std::string& path) {
  const size_t slash = path.find('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

void check_unsupported(Context& context, const ImageFiles& images,
                       const std::vector<std::string>& paths, bool needs_labels) {
  if (paths.empty()) return;
  for (const std::string& path : paths) {
    const std::string name = class_folder_of(path);
    if (!needs_labels || name.empty() || std::ranges::binary_search(images.classes, name)) continue;
    throw std::invalid_argument(fmt::format(
        "{}: the class \"{}\" has only images of a format that is not read, such as {}. Convert "
        "them to {}, or remove the folder.",
        images.root.string(), name, path, kFormats));
  }
  context.note(fmt::format(
      "warning: {} files in {} look like images and are not read, such as {}. Convert them to {}.",
      paths.size(), images.root.string(), paths[0], kFormats));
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
  check_unsupported(context, images, listing.unsupported, needs_labels);
  if (images.files.empty())
    throw std::invalid_argument(
        fmt::format("{}: there are no {} images in it.", root.string(), kFormats));
  if (needs_labels && !images.classes.empty() && images.files[0].label.empty()) {
    const std::string first = images.files[0].path;
    const size_t loose =
        std::erase_if(images.files, [](const ImageFile& file) { return file.label.empty(); });
    context.note(
        fmt::format("warning: {} images in {} are in no class folder and are not read, such as {}.",
                    loose, root.string(), first));
  }
  for (const std::string& path : listing.ignored) {
    const std::string name = class_folder_of(path);
    if (!needs_labels || name.empty() || path.ends_with('/') ||
        std::ranges::binary_search(images.classes, name))
      continue;
    context.note(fmt::format("warning: {} has no {} image, so it is no class.",
                             (root / name).string(), kFormats));
  }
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

ImageFiles split_off(ImageFiles& images, double fraction, uint64_t seed) {
  std::map<std::string, std::vector<uint64_t>> lots;
  for (const ImageFile& file : images.files)
    lots[file.label].push_back(io::checksum(file.path, seed));
  std::map<std::string, uint64_t> thresholds;
  for (const auto& [label, drawn] : lots) thresholds[label] = threshold_of(drawn, fraction);
  ImageFiles part{images.source, images.root, {}, images.classes};
  for (ImageFile& file : std::exchange(images.files, {})) {
    const bool leaves = io::checksum(file.path, seed) < thresholds[file.label];
    (leaves ? part : images).files.push_back(std::move(file));
  }
  return part;
}

}  // namespace lockstep::trainer::classify
