#include "scene_data.h"

#include <mutex>

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/tasks/common/split.h>
#include <lockstep/trainer/tasks/common/stored_classes.h>

namespace lockstep::trainer::segment {
namespace {

// `trainer check` lists all such samples, and data.skip_unreadable may allow them.
void refuse_incomplete(const Context& context, const std::vector<Pair>& pairs) {
  const auto is_incomplete = [](const Pair& pair) { return !pair.fault.empty(); };
  const int64_t count = std::ranges::count_if(pairs, is_incomplete);
  if (count <= context.config().get<int64_t>("data.skip_unreadable")) return;
  if (context.command() == Command::check && count < std::ssize(pairs)) return;
  throw std::invalid_argument(fmt::format(
      "{} Files are missing for {} of the {} samples. Add them, or check data.images and "
      "data.masks. `trainer check` lists them all.",
      std::ranges::find_if(pairs, is_incomplete)->fault, count, pairs.size()));
}

// The trainer itself knows of each sample's first image.
std::vector<std::filesystem::path> further_files(const std::vector<Pair>& pairs) {
  std::vector<std::filesystem::path> files;
  for (const Pair& pair : pairs) {
    files.insert(files.end(), pair.images.begin() + 1, pair.images.end());
    if (!pair.mask.empty()) files.push_back(pair.mask);
  }
  return files;
}

}  // namespace

void SceneData::declare(Keys& keys) {
  keys.add("data.format", &format_).one_of({"masks", "tensors"}).fixed().saved_with_weights();
  keys.add("data.classes", &classes);
  const std::vector<std::string> files{"masks"};
  keys.add("data.val_fraction", &val_fraction_)
      .at_least(0)
      .below(1)
      .when("data.format", files)
      .fixed()
      .saved_with_weights();
  for (const Key& key : {keys.add("data.resize", &resize_).one_of({"stretch", "none"}),
                         keys.add("data.resize", &preparation_.fit).at_least(4).at_most(1e5),
                         keys.add("data.min_max", &preparation_.min_max),
                         keys.add("data.mask_orientation", &mask_orientation_)
                             .one_of({"upright", "stored"})
                             .formerly("upright")})
    key.when("data.format", files).saved_with_weights();
  pair_keys_.declare(keys);
  image_keys_.declare(keys, files);
  values_.declare(keys);
  augmentation_.declare(keys);
}

void SceneData::find(Context& context, const io::Metadata& of_weights) {
  if (!context.trains() && context.val_path().empty() && val_fraction_ == 0)
    context.config().refuse("data.val", "it is not set. Name the data to read.");
  if (classes.empty()) classes = stored_classes(context, of_weights);
  has_names = !classes.empty();
  pair_keys_.open(context.config(), of_weights);
  values_.open(context.config(), of_weights);
  augmentation_.open(context.config());
  format_ == "masks" ? find_files(context) : find_tensors(context);
}

void SceneData::find_files(Context& context) {
  std::vector<int64_t>& fit = preparation_.fit;
  if (!fit.empty() && fit.size() != 2)
    context.config().refuse("data.resize", "give the limits of both sides, as in [2048, 512].");
  if (!std::ranges::is_sorted(fit, std::greater())) std::ranges::reverse(fit);
  preparation_.stretches = fit.empty() && resize_ == "stretch";

  const bool needs_masks = context.command() != Command::predict;
  const bool splits = context.val_path().empty() && val_fraction_ > 0;
  std::vector<Pair> for_training;
  std::vector<Pair> for_val;
  if (context.trains() || splits) for_training = pair_keys_.find(context, false, needs_masks);
  if (!context.val_path().empty()) for_val = pair_keys_.find(context, true, needs_masks);
  const auto lot = [](const Pair& pair, uint64_t seed) {
    return Lot{.number = io::checksum(pair.name, seed),
               .file = pair.images.size() == 1 ? pair.images[0] : ""};
  };
  if (splits) for_val = split_off(context, for_training, val_fraction_, lot);
  if (!context.trains()) for_training.clear();
  refuse_incomplete(context, for_training);
  refuse_incomplete(context, for_val);

  const auto open = [&](const std::string& key, std::vector<Pair> pairs) {
    const int64_t dates = std::ssize(pairs[0].images);
    const data::ImageOptions options = image_keys_.options(
        context, std::ssize(pairs), [&](int64_t index) { return pairs[index].images[0]; },
        /*is_stretched=*/preparation_.min_max);
    preparation_.size = {options.height, options.width};
    while (std::ssize(preparation_.mean) < dates * options.pixels.channels) {
      std::ranges::copy(options.mean, std::back_inserter(preparation_.mean));
      std::ranges::copy(options.std, std::back_inserter(preparation_.std));
    }
    context.depends_on(key, further_files(pairs));
    return scenes_of_files(std::move(pairs), options.pixels, values_, mask_orientation_);
  };
  if (!for_training.empty()) train_scenes_ = open("data.train", std::move(for_training));
  if (!for_val.empty()) val_scenes_ = open("data.val", std::move(for_val));
}

void SceneData::find_tensors(Context& context) {
  const auto& first = context.trains() ? context.train_path() : context.val_path();
  preparation_ = {.size = scenes_of_tensors(first, false, values_)->open(0).size,
                  .stretches = false};
  if (context.trains()) train_scenes_ = scenes_of_tensors(context.train_path(), true, values_);
  if (context.val_path().empty()) return;
  val_scenes_ =
      scenes_of_tensors(context.val_path(), context.command() != Command::predict, values_);
  if (train_scenes_ && train_scenes_->channels() != val_scenes_->channels()) {
    context.config().refuse("data.val",
                            fmt::format("it has {} channels, but data.train has {}.",
                                        val_scenes_->channels(), train_scenes_->channels()));
  }
}

std::vector<int64_t> SceneData::input_shape() const {
  return {(train_scenes_ ? train_scenes_ : val_scenes_)->channels(), preparation_.size.height,
          preparation_.size.width};
}

int64_t SceneData::classes_in_keys() const {
  return std::max(std::ssize(classes), values_.classes_in_table());
}

void SceneData::open(Context& context, int64_t num_classes) {
  values_.set_classes(context.config(), num_classes);
  const int64_t count = std::max<int64_t>(num_classes, 2);
  if (num_classes == 1 && classes.empty()) classes = {"foreground"};
  if (num_classes == 1 && classes.size() == 1) classes.insert(classes.begin(), "background");
  if (has_names && std::ssize(classes) != count) {
    context.config().refuse("data.classes",
                            fmt::format("it has {} names, and there are {} classes. Name each one.",
                                        classes.size(), count));
  }
  while (std::ssize(classes) < count) classes.push_back(std::to_string(classes.size()));
  if (context.command() != Command::predict) settle_masks(context);
  if (val_scenes_) val = std::make_shared<WholeScenes>(val_scenes_, preparation_);
  if (train_scenes_)
    train = std::make_shared<Crops>(train_scenes_, preparation_, augmentation_, count);
}

void SceneData::settle_masks(Context& context) {
  const int64_t in_training = train_scenes_ ? train_scenes_->size() : 0;
  const auto of_both = [&](auto member) {
    return [&, member](int64_t index) {
      return index < in_training ? std::invoke(member, train_scenes_, index)
                                 : std::invoke(member, val_scenes_, index - in_training);
    };
  };
  const auto mask = of_both(&Scenes::mask);
  const auto path = of_both(&Scenes::mask_path_of);
  const MaskSurvey survey =
      survey_masks(context.config(), in_training + (val_scenes_ ? val_scenes_->size() : 0), mask);
  const MaskSurvey::Masks without_meaning = values_.settle(context, survey, path);

  // A bad mask throws now, unless `check` is about to list it or the loader may skip it.
  if (context.command() == Command::check ||
      context.config().get<int64_t>("data.skip_unreadable") > 0)
    return;
  for (const MaskSurvey::Masks& masks : {survey.unreadable, without_meaning, survey.too_varied}) {
    if (masks.count > 0) values_.labels(mask(masks.first), path(masks.first));
  }
}

void SceneData::save(io::Metadata& metadata) const {
  if (has_names) metadata["classes"] = io::to_text(io::Json(classes));
  pair_keys_.save(metadata);
  values_.save(metadata);
}

std::vector<int64_t> SceneData::count(const Config& config, const Scenes& scenes, int64_t first,
                                      int64_t step) const {
  std::vector<int64_t> sums(classes.size() + 1);
  std::mutex mutex;
  in_threads(config, (scenes.size() - first + step - 1) / step, [&](int64_t nth) {
    const int64_t index = first + (nth * step);
    try {
      const std::vector<int64_t> own = count_pixels(
          values_.labels(scenes.mask(index), scenes.mask_path_of(index)), std::ssize(classes));
      const std::scoped_lock lock(mutex);
      std::ranges::transform(own, sums, sums.begin(), std::plus());
    } catch (const std::invalid_argument&) {
      return;  // Loading it will say what is wrong.
    }
  });
  return sums;
}

}  // namespace lockstep::trainer::segment
