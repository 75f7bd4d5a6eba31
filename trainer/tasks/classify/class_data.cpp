#include "class_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/json.h>
#include <lockstep/trainer/tasks/classify/spellings.h>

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
      .fixed()
      .saved_with_weights();
  keys.add("data.augment", &augment_)
      .one_of({"none", "basic", "imagenet"})
      .when("data.format", images);
  keys.add("data.vertical_flip", &vertical_flip_).when("data.format", images);
  keys.add("data.rotation", &rotation_).at_least(0).at_most(180).when("data.format", images);
  for (const Key& key :
       {keys.add("data.crop_pct", &crop_pct_).at_least(0.1).at_most(1).formerly("0.875"),
        keys.add("data.similar_classes", &similar_classes_)
            .one_of({"merge", "separate"})
            .formerly("separate")})
    key.when("data.format", images).saved_with_weights();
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

// `known` are the classes that the weights or the training set have, if there are any yet.
ImageFiles ClassData::find(Context& context, const std::filesystem::path& source, bool needs_labels,
                           const std::vector<std::string>& known) const {
  ImageFiles images = find_images(context, source, table_keys_, needs_labels);
  if (similar_classes_ == "merge") merge_spellings(images, known);
  if (similar_classes_ || !needs_labels) return images;
  std::set<std::string> names(known.begin(), known.end());
  names.insert(images.classes.begin(), images.classes.end());
  if (const auto similar = similar_classes({names.begin(), names.end()})) {
    context.config().refuse(
        "data.similar_classes",
        fmt::format(
            "{}: the classes \"{}\" and \"{}\" differ only in their spelling, such as in case "
            "or Unicode form. Set this to merge if they are one class, or to separate.",
            source.string(), similar->first, similar->second));
  }
  return images;
}

data::ImageOptions ClassData::options_for(Context& context, const ImageFiles& images) {
  const int64_t count = std::ssize(images.files);
  const auto path_of = [&](int64_t index) { return images.root / images.files[index].path; };
  data::ImageOptions options = image_keys_.options(context, count, path_of);
  options.crop_pct = crop_pct_;
  return options;
}

void ClassData::open_image_files(Context& context) {
  const bool predicts = context.command() == Command::predict;
  const bool splits = context.val_path().empty() && val_fraction_ > 0;
  std::error_code absent;
  const auto& output = context.config().get<std::filesystem::path>("output");
  if (predicts && equivalent(context.val_path(), output / "predictions.csv", absent))
    context.config().refuse("output", "the predictions would replace data.val. Choose another.");
  std::optional<ImageFiles> for_training;
  if (context.trains() || splits || (classes.empty() && !context.train_path().empty()))
    for_training = find(context, context.train_path(), /*needs_labels=*/true, classes);
  if (classes.empty() && for_training) classes = for_training->classes;
  std::optional<ImageFiles> for_val;
  if (!context.val_path().empty()) for_val = find(context, context.val_path(), !predicts, classes);
  if (splits) for_val = hold_out(context, *for_training, val_fraction_);
  if (classes.empty()) classes = for_val->classes;
  if (!context.trains()) restore_bytes(classes, for_val->classes);

  data::ImageOptions options = options_for(context, context.trains() ? *for_training : *for_val);
  // A model that learns from whole images must later see whole images, also of other sizes.
  if (context.trains() && !crop_pct_ && image_keys_.all_have_the_size())
    options.crop_pct = crop_pct_ = 1;
  if (for_val) {
    const data::ImageOptions of_val = context.trains() ? options_for(context, *for_val) : options;
    val = open_images(std::move(*for_val), predicts ? nullptr : &classes, of_val);
  }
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
