#include "class_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/json.h>

namespace lockstep::trainer::classify {
namespace {

// Gives stored names back the bytes that JSON could not hold, wherever that is beyond doubt.
void restore_bytes(std::vector<std::string>& stored, const std::vector<std::string>& found) {
  if (json_of(stored) == json_of(found)) stored = found;
  std::map<std::string, std::vector<std::string>> by_json;
  for (const std::string& name : found) by_json[json_of({name})].push_back(name);
  const std::multiset<std::string> all(stored.begin(), stored.end());
  for (std::string& name : stored) {
    const std::vector<std::string>& candidates = by_json[json_of({name})];
    if (candidates.size() == 1 && all.count(name) == 1) name = candidates[0];
  }
}

}  // namespace

std::string json_of(const std::vector<std::string>& names) { return io::to_text(io::Json(names)); }

void ClassData::declare(Keys& keys) {
  const std::vector<std::string> images{"image_folder"};
  keys.add("data.format", &format_)
      .one_of({"image_folder", "idx", "tensors"})
      .fixed()
      .saved_with_weights();
  keys.add("data.val_fraction", &val_fraction_)
      .at_least(0)
      .below(1)
      .when("data.format", images)
      .fixed();
  keys.add("data.augment", &augment_)
      .one_of({"none", "basic", "imagenet"})
      .when("data.format", images);
  keys.add("data.vertical_flip", &vertical_flip_).when("data.format", images);
  keys.add("data.rotation", &rotation_).at_least(0).at_most(180).when("data.format", images);
  image_keys_.declare(keys, images);
  table_keys_.declare(keys);
}

void ClassData::open(Context& context, const std::vector<std::string>& stored_classes) {
  if (!context.trains() && context.val_path().empty() && val_fraction_ == 0)
    context.config().refuse("data.val", "it is not set. Name the data to read.");
  if (format_ == "image_folder") {
    if (!context.trains()) classes = stored_classes;
    return open_image_files(context);
  }
  const auto open = format_ == "idx" ? open_idx : open_tensors;
  if (context.trains()) train = open(context.train_path());
  if (!context.val_path().empty()) val = open(context.val_path());
  if (train && val && val->sample_shape != train->sample_shape) {
    context.config().refuse("data.val",
                            fmt::format("its samples are {}, but those of data.train are {}.",
                                        val->sample_shape, train->sample_shape));
  }
}

void ClassData::open_image_files(Context& context) {
  const bool predicts = context.command() == Command::predict;
  const bool splits = context.val_path().empty() && val_fraction_ > 0;
  std::optional<ImageFiles> for_training;
  if (context.trains() || splits || (classes.empty() && !context.train_path().empty()))
    for_training = find_images(context, context.train_path(), table_keys_, /*needs_labels=*/true);
  std::optional<ImageFiles> for_val;
  if (!context.val_path().empty())
    for_val = find_images(context, context.val_path(), table_keys_, !predicts);
  if (splits) for_val = split_off(*for_training, val_fraction_, context.seed());
  if (for_val && for_val->files.empty())
    context.config().refuse("data.val_fraction", "it leaves no image for validation. Raise it.");
  if (classes.empty()) classes = (for_training ? for_training : for_val)->classes;
  if (!context.trains()) restore_bytes(classes, for_val->classes);

  const ImageFiles& first = context.trains() ? *for_training : *for_val;
  data::ImageOptions options =
      image_keys_.options(context, std::ssize(first.files),
                          [&](int64_t index) { return first.root / first.files[index].path; });
  if (for_val) val = open_images(std::move(*for_val), predicts ? nullptr : &classes, options);
  if (!context.trains()) return;
  if (augment_ != "none")
    options.augment = augment_ == "basic" ? data::Augment::basic : data::Augment::imagenet;
  if (augment_ == "imagenet" && options.pixels.channels != 3)
    context.config().refuse("data.augment", "RandAugment needs 3 channels. Use basic.");
  options.vertical_flip = vertical_flip_;
  options.rotation = rotation_;
  train = open_images(std::move(*for_training), &classes, options);
}

}  // namespace lockstep::trainer::classify
