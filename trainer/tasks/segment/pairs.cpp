#include "pairs.h"

#include <ranges>

#include <fmt/format.h>

#include <lockstep/data/csv.h>
#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::trainer::segment {
namespace {

namespace fs = std::filesystem;

bool is_folder(const fs::path& path) { return io::type_of(path) == fs::file_type::directory; }

// Such as "../gtFine/{split}/*_labelIds". The name may have folders in it, and the extension may be
// left out.
class Pattern {
 public:
  Pattern(const Config& config, std::string key, std::string text, const fs::path& source)
      : key_(std::move(key)) {
    if (std::ranges::count(text, '*') != 1 || text.find('/', text.find('*')) != std::string::npos) {
      config.refuse(key_,
                    fmt::format("\"{}\" needs one * for the name, after its last slash, as in "
                                "\"masks/*_label\".",
                                text));
    }
    const bool is_list = !is_folder(source);
    const fs::path whole = (fs::absolute(source) / "").lexically_normal().parent_path();
    const std::string_view split = "{split}";
    for (size_t at = 0; (at = text.find(split, at)) != std::string::npos; ++at)
      text.replace(at, split.size(), is_list ? whole.stem() : whole.filename());
    const size_t star = text.rfind('*');
    const size_t start = text.rfind('/', star) + 1;
    folder_ =
        ((is_list ? source.parent_path() : source) / text.substr(0, start)).lexically_normal();
    if (folder_.empty()) folder_ = ".";
    before_ = text.substr(start, star - start);
    after_ = text.substr(star + 1);
  }

  bool has_folder() const { return is_folder(folder_); }
  fs::path path_for(const std::string& name) const {
    return folder_ /
           (before_ + name + after_ + (after_.find('.') == std::string::npos ? ".*" : ""));
  }

  /// The files that fit, by name, apart from those in `taken`.
  std::map<std::string, fs::path> files(Context& context,
                                        const std::set<fs::path>& taken = {}) const {
    if (!has_folder()) {
      context.config().refuse(
          key_,
          fmt::format("there is no folder {}. Say where the files lie, with * for their names.",
                      folder_.string()));
    }
    const data::Listing listing = data::list_images(folder_);
    if (!listing.unsupported.empty()) {
      context.note(fmt::format(
          "warning: {} files in {} look like images and are not read, such as {}. Convert them to "
          "PNG or TIFF.",
          listing.unsupported.size(), folder_.string(), listing.unsupported[0]));
    }
    std::map<std::string, fs::path> found;
    for (const std::string& file : listing.images) {
      const fs::path path = (folder_ / file).lexically_normal();
      std::optional<std::string> name = name_in(fs::path(file).replace_extension());
      if (!name) name = name_in(file);
      if (!name || taken.contains(path) || found.emplace(*name, path).second) continue;
      context.config().refuse(
          key_, fmt::format("{} and {} have the same name. Remove one, or end the pattern with an "
                            "extension.",
                            found[*name].string(), path.string()));
    }
    return found;
  }

  /// Whether it picks some files out of a folder that the other takes whole.
  bool is_narrower_than(const Pattern& other) const {
    return folder_ != other.folder_ ||
           before_.size() + after_.size() > other.before_.size() + other.after_.size();
  }

 private:
  std::optional<std::string> name_in(const std::string& file) const {
    const size_t fixed = before_.size() + after_.size();
    if (file.size() <= fixed || !file.starts_with(before_) || !file.ends_with(after_)) return {};
    return file.substr(before_.size(), file.size() - fixed);
  }

  std::string key_;
  fs::path folder_;
  std::string before_;
  std::string after_;
};

using Files = std::map<std::string, fs::path>;

std::set<fs::path> paths_in(const Files& files) {
  const auto paths = std::views::values(files);
  return {paths.begin(), paths.end()};
}

// One name a line, which may have its image's extension.
std::vector<std::string> listed_names(const fs::path& list, const Files& images) {
  std::vector<std::string> names;
  for (const data::CsvRow& row : data::read_csv(list)) {
    const std::string& cell = row.cells[0];
    const std::string name = cell.substr(0, cell.find_last_not_of(" \t") + 1);
    const std::string stem = fs::path(name).replace_extension();
    if (!name.empty())
      names.push_back(!images.contains(name) && images.contains(stem) ? stem : name);
  }
  return names;
}

void note_masks_without_image(Context& context, const Files& masks, const Files& images) {
  const auto is_alone = [&](const auto& mask) { return !images.contains(mask.first); };
  const auto first = std::ranges::find_if(masks, is_alone);
  if (first == masks.end()) return;
  context.note(fmt::format("warning: {} masks have no image and are not read, such as {}.",
                           std::ranges::count_if(masks, is_alone), first->second.string()));
}

}  // namespace

void PairKeys::declare(Keys& keys) {
  for (const Key& key : {keys.add("data.images", &images_), keys.add("data.masks", &masks_),
                         keys.add("data.val_masks", &val_masks_)})
    key.when("data.format", {"masks"});
}

void PairKeys::open(const Config& config, const io::Metadata& of_weights) {
  if (config.is_set("data.images") || !of_weights.contains("dates")) return;
  try {
    images_ = io::parse_json(of_weights.at("dates"));
  } catch (const io::Json::exception&) {
    config.refuse("data.images",
                  "it is not set, and the weights' \"dates\" is no list of patterns.");
  }
}

void PairKeys::save(io::Metadata& metadata) const {
  if (images_.size() > 1) metadata["dates"] = io::to_text(io::Json(images_));
}

std::vector<Pair> PairKeys::find(Context& context, bool of_val, bool needs_masks) const {
  const Config& config = context.config();
  const fs::path& source = of_val ? context.val_path() : context.train_path();
  if (images_.empty()) config.refuse("data.images", "give a pattern, such as \"images/*\".");
  if (!needs_masks && images_.size() == 1 && !is_folder(source) && data::is_image(source))
    return {{source.stem(), {source}}};

  std::vector<Pattern> dates;
  for (const std::string& text : images_) dates.emplace_back(config, "data.images", text, source);
  if (!needs_masks && dates.size() == 1 && !dates[0].has_folder() && is_folder(source))
    dates[0] = Pattern(config, "data.images", "*", source);
  const bool own_key = of_val && val_masks_;
  const Pattern of_masks(config, own_key ? "data.val_masks" : "data.masks",
                         own_key ? *val_masks_ : masks_, source);

  // Images and masks may share a folder. The narrower pattern then takes its files first.
  const bool masks_first = of_masks.is_narrower_than(dates[0]);
  Files masks;
  if (masks_first && (needs_masks || of_masks.has_folder())) masks = of_masks.files(context);
  std::vector<Files> images;
  for (const Pattern& date : dates) images.push_back(date.files(context, paths_in(masks)));
  if (!masks_first && needs_masks) masks = of_masks.files(context, paths_in(images[0]));

  std::vector<std::string> names;
  if (is_folder(source)) {
    std::set<std::string> all;
    for (const Files& date : images)
      std::ranges::copy(std::views::keys(date), std::inserter(all, all.end()));
    names.assign(all.begin(), all.end());
    if (needs_masks) note_masks_without_image(context, masks, images[0]);
  } else {
    names = listed_names(source, images[0]);
  }
  if (names.empty()) {
    throw std::invalid_argument(fmt::format("{}: it has no image that fits {}. Check data.images.",
                                            source.string(), dates[0].path_for("*").string()));
  }

  std::vector<Pair> pairs;
  for (const std::string& name : names) {
    Pair& pair = pairs.emplace_back(Pair{name});
    for (size_t date = 0; date < dates.size(); ++date) {
      const bool is_there = images[date].contains(name);
      pair.images.push_back(is_there ? images[date][name] : dates[date].path_for(name));
      if (!is_there) pair.fault = pair.images.back().string() + ": there is no such image.";
    }
    if (!needs_masks || !pair.fault.empty()) continue;
    if (masks.contains(name)) {
      pair.mask = masks[name];
    } else {
      pair.fault = fmt::format("{}: it has no mask {}.", pair.images[0].string(),
                               of_masks.path_for(name).string());
    }
  }
  return pairs;
}

}  // namespace lockstep::trainer::segment
