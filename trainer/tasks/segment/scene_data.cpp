#include "scene_data.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/tasks/common/split.h>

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

}  // namespace

void SceneData::declare(Keys& keys) {
  keys.add("data.format", &format_).one_of({"masks", "tensors"}).fixed().saved_with_weights();
  keys.add("data.classes", &classes);
  const std::vector<std::string> files{"masks"};
  keys.add("data.val_fraction", &val_fraction_)
      .at_least(0)
      .below(1)
      .when("data.format", files)
      .fixed();
  for (const Key& key : {keys.add("data.resize", &resize_).one_of({"stretch", "none"}),
                         keys.add("data.resize", &preparation_.fit).at_least(4).at_most(1e5),
                         keys.add("data.min_max", &preparation_.min_max)})
    key.when("data.format", files).saved_with_weights();
  pair_keys_.declare(keys);
  image_keys_.declare(keys, files);
  values_.declare(keys);
  augmentation_.declare(keys);
}

void SceneData::find(Context& context, const io::Metadata& of_weights) {
  if (!context.trains() && context.val_path().empty() && val_fraction_ == 0)
    context.config().refuse("data.val", "it is not set. Name the data to read.");
  try {
    if (classes.empty() && of_weights.contains("classes"))
      classes = io::parse_json(of_weights.at("classes"));
  } catch (const io::Json::exception&) {
    context.note("Their metadata \"classes\" is not a list of names, and is not used.");
  }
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
  const auto lot = [&](const Pair& pair) { return io::checksum(pair.name, context.seed()); };
  if (splits) for_val = split_off(for_training, val_fraction_, lot);
  if (splits && for_val.empty())
    context.config().refuse("data.val_fraction", "it leaves no image for validation. Raise it.");
  if (!context.trains()) for_training.clear();
  refuse_incomplete(context, for_training);
  refuse_incomplete(context, for_val);

  const std::vector<Pair>& first = context.trains() ? for_training : for_val;
  const data::ImageOptions options = image_keys_.options(
      context, std::ssize(first), [&](int64_t index) { return first[index].images[0]; });
  preparation_.size = {options.height, options.width};
  for (size_t date = 0; date < first[0].images.size(); ++date) {
    std::ranges::copy(options.mean, std::back_inserter(preparation_.mean));
    std::ranges::copy(options.std, std::back_inserter(preparation_.std));
  }
  if (!for_training.empty())
    train_scenes_ = scenes_of_files(std::move(for_training), options.pixels, values_);
  if (!for_val.empty()) val_scenes_ = scenes_of_files(std::move(for_val), options.pixels, values_);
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
  if (val_scenes_) val = std::make_shared<WholeScenes>(val_scenes_, preparation_);
  if (!train_scenes_) return;
  train = std::make_shared<Crops>(train_scenes_, preparation_, augmentation_, count);

  // Masks of 0 and 255 for two classes would train nothing but background, in silence.
  constexpr int64_t kMasksLookedAt = 8;
  const std::vector<int64_t> pixels =
      this->count(*train_scenes_, 0, (train_scenes_->size() / kMasksLookedAt) + 1);
  if (pixels[0] > 0 && std::all_of(pixels.begin() + 1, pixels.end() - 1, std::logical_not())) {
    context.note(fmt::format("warning: the masks that were looked at have no class but 0. {}",
                             pixels.back() > 0
                                 ? "If 255 is their foreground, set model.num_classes to 1, or "
                                   "data.mask_values to [0, 255]."
                                 : "`trainer check` counts the pixels of all."));
  }
}

void SceneData::save(io::Metadata& metadata) const {
  if (has_names) metadata["classes"] = io::to_text(io::Json(classes));
  pair_keys_.save(metadata);
  values_.save(metadata);
}

std::vector<int64_t> SceneData::count(const Scenes& scenes, int64_t first, int64_t step) const {
  std::vector<int64_t> sums(classes.size() + 1);
  for (int64_t index = first; index < scenes.size(); index += step) {
    try {
      std::ranges::transform(count_pixels(scenes.labels(index), std::ssize(classes)), sums,
                             sums.begin(), std::plus());
    } catch (const std::invalid_argument&) {
      continue;  // Loading it will say what is wrong.
    }
  }
  return sums;
}

}  // namespace lockstep::trainer::segment
