#include "pairs.h"

#include <ranges>

#include <fmt/format.h>

#include <lockstep/data/csv.h>
#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/tasks/common/left_out.h>

namespace lockstep::trainer::segment {
namespace {

namespace fs = std::filesystem;

bool is_folder(const fs::path& path) { return io::type_of(path) == fs::file_type::directory; }

using Files = std::map<std::string, fs::path>;

fs::path resolved(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

// The output of `predict` may lie among its images, or be their folder. Both paths are resolved.
bool is_prediction(const fs::path& path, const fs::path& output) {
  const fs::path inside = path.lexically_relative(output);
  return inside.has_parent_path() &&
         (*inside.begin() == "predictions" || *inside.begin() == "overlays");
}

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

  /// The files that fit, by name, apart from those in `taken`. Where `left_out` is given, it gets
  /// those that fit and are of another format.
  Files files(const Context& context, const std::set<fs::path>& taken = {},
              std::vector<std::string>* left_out = nullptr) const {
    if (!has_folder()) {
      context.config().refuse(
          key_,
          fmt::format("there is no folder {}. Say where the files lie, with * for their names.",
                      folder_.string()));
    }
    const data::Listing listing = data::list_images(folder_);
    const fs::path folder = resolved(folder_);
    const fs::path output = resolved(context.config().get<fs::path>("output"));
    Files found;
    for (const std::string& file : listing.images) {
      if (context.command() == Command::predict && is_prediction(folder / file, output)) continue;
      const fs::path path = (folder_ / file).lexically_normal();
      const std::optional<std::string> name = name_of(file);
      if (!name || taken.contains(path) || found.emplace(*name, path).second) continue;
      context.config().refuse(
          key_, fmt::format("{} and {} have the same name. Remove one, or end the pattern with an "
                            "extension.",
                            found[*name].string(), path.string()));
    }
    for (const std::string& file : listing.unsupported) {
      if (left_out != nullptr && name_of(file))
        left_out->push_back(unsupported_image(folder_ / file));
    }
    return found;
  }

  bool shares_folder_with(const Pattern& other) const {
    return resolved(folder_ / ".") == resolved(other.folder_ / ".");
  }

  /// Whether it picks some files out of a folder that the other takes whole.
  bool is_narrower_than(const Pattern& other) const {
    return folder_ != other.folder_ ||
           before_.size() + after_.size() > other.before_.size() + other.after_.size();
  }

 private:
  std::optional<std::string> name_of(const std::string& file) const {
    const std::optional<std::string> name = name_in(fs::path(file).replace_extension());
    return name ? name : name_in(file);
  }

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

std::set<fs::path> paths_in(const Files& files) {
  const auto paths = std::views::values(files);
  return {paths.begin(), paths.end()};
}

// One name a line, which may have its image's extension.
std::vector<std::string> listed_names(const fs::path& list, const Files& images, bool keeps_repeats,
                                      std::vector<std::string>& left_out) {
  std::vector<std::string> names;
  std::map<std::string, int64_t> lines;
  for (const data::CsvRow& row : data::read_csv(list)) {
    const std::string& cell = row.cells[0];
    std::string name = cell.substr(0, cell.find_last_not_of(" \t") + 1);
    if (name.empty()) continue;
    const std::string stem = fs::path(name).replace_extension();
    if (!images.contains(name) && images.contains(stem)) name = stem;
    const auto [first, is_new] = lines.emplace(name, row.line);
    if (is_new || keeps_repeats) {
      names.push_back(name);
    } else {
      left_out.push_back(repeated_line(list, row.line, first->second));
    }
  }
  return names;
}

// The training and the validation images may share one folder of masks.
void add_masks_without_image(const Context& context, Files masks, const Files& images,
                             const std::optional<Pattern>& of_other_set,
                             std::vector<std::string>& left_out) {
  const auto erase = [&](const Files& found) {
    std::erase_if(masks, [&](const auto& mask) { return found.contains(mask.first); });
  };
  erase(images);
  if (!masks.empty() && of_other_set && of_other_set->has_folder())
    erase(of_other_set->files(context));
  for (const fs::path& path : std::views::values(masks))
    left_out.push_back(path.string() +
                       ": this mask has no image. Add the image, or remove the mask.");
}

}  // namespace

void PairKeys::declare(Keys& keys) {
  for (const Key& key :
       {keys.add("data.images", &images_), keys.add("data.masks", &masks_),
        keys.add("data.val_masks", &val_masks_), declare_keep_repeats(keys, &keeps_repeats_)})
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
  if (!needs_masks && images_.size() == 1 && !is_folder(source) && data::is_image(source)) {
    if (is_prediction(resolved(source), resolved(config.get<fs::path>("output"))))
      config.refuse("output", "the prediction would replace its image. Choose another folder.");
    return {{source.stem(), {source}}};
  }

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
  std::vector<std::string> left_out;
  for (const Pattern& date : dates)
    images.push_back(date.files(context, paths_in(masks), is_folder(source) ? &left_out : nullptr));
  if (!masks_first && needs_masks) masks = of_masks.files(context, paths_in(images[0]));

  std::vector<std::string> names;
  if (is_folder(source)) {
    std::set<std::string> all;
    for (const Files& date : images)
      std::ranges::copy(std::views::keys(date), std::inserter(all, all.end()));
    names.assign(all.begin(), all.end());
    if (needs_masks) {
      const fs::path& other = of_val ? context.train_path() : context.val_path();
      std::optional<Pattern> of_other_set;
      if (!other.empty() && !val_masks_ &&
          of_masks.shares_folder_with(Pattern(config, "data.masks", masks_, other)))
        of_other_set.emplace(config, "data.images", images_[0], other);
      add_masks_without_image(context, masks, images[0], of_other_set, left_out);
    }
  } else {
    names = listed_names(source, images[0], keeps_repeats_, left_out);
  }
  if (names.empty()) {
    throw std::invalid_argument(fmt::format(
        "{}: it has no JPEG, PNG, WebP, TIFF or BMP image that fits {}. Check data.images.",
        source.string(), dates[0].path_for("*").string()));
  }
  leave_out(context, left_out);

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
