#include "image_keys.h"

#include <fmt/format.h>

#include <lockstep/data/images.h>

namespace lockstep::trainer {
namespace {

using PathOf = std::function<std::filesystem::path(int64_t)>;

// From all over the list. A damaged one is reported when it is loaded.
std::vector<data::ImageInfo> inspect_some(int64_t count, const PathOf& path_of) {
  constexpr int64_t kImages = 8;
  std::vector<data::ImageInfo> found;
  for (int64_t index = 0; index < count; index += (count + kImages - 1) / kImages) {
    try {
      found.push_back(data::inspect_image(path_of(index)));
    } catch (const std::invalid_argument&) {
      continue;
    }
  }
  return found;
}

void warn_of_range(Context& context, std::vector<data::ImageInfo> images) {
  std::erase_if(images,
                [](const data::ImageInfo& image) { return image.white > 1 && image.white <= 255; });
  if (images.empty()) return;
  double low = INFINITY;
  double high = -INFINITY;
  for (const data::ImageInfo& image : images) {
    low = std::min(low, image.values.low);
    high = std::max(high, image.values.high);
  }
  const double white = images[0].white;
  const bool dark = white > 1 && high < white / 4;
  if (!dark && high <= 4 * white && low >= (white > 1 ? 0 : -4)) return;
  const double top = high > 1 ? std::exp2(std::ceil(std::log2(high + 1))) - 1 : 1;
  context.note(
      fmt::format("warning: the images that were looked at have values from {} to {}, and white is "
                  "{}. So they {}. Set data.value_range, such as [{}, {}].",
                  low, high, white, dark ? "would come out nearly black" : "do not fit the range",
                  std::min(std::floor(low), 0.0), top));
}

std::vector<float> for_each_channel(const Context& context, const std::string& key,
                                    const std::vector<double>& values, int channels) {
  if (values.size() == 1) return std::vector(channels, static_cast<float>(values[0]));
  if (std::ssize(values) != channels) {
    context.config().refuse(
        key, fmt::format("it has {} values, and the images have {} channels. Give one for "
                         "each, or one for all.",
                         values.size(), channels));
  }
  return {values.begin(), values.end()};
}

}  // namespace

void ImageKeys::declare(Keys& keys, const std::vector<std::string>& formats) {
  for (const Key& key : {keys.add("data.image_size", &side_).at_least(4).at_most(4096).harmless(),
                         keys.add("data.image_size", &sides_).at_least(4).at_most(4096).harmless(),
                         keys.add("data.channels", &channels_).at_least(1).at_most(512),
                         keys.add("data.value_range", &value_range_), keys.add("data.mean", &mean_),
                         keys.add("data.std", &std_).above(0)}) {
    key.saved_with_weights();
    if (!formats.empty()) key.when("data.format", formats);
  }
}

data::ImageOptions ImageKeys::options(Context& context, int64_t count, const PathOf& path_of) {
  const Config& config = context.config();
  const std::vector<int64_t> sides = sides_.value_or(std::vector{side_, side_});
  if (sides.size() != 2) config.refuse("data.image_size", "give one number, or [height, width].");
  if (value_range_ && (value_range_->size() != 2 || !((*value_range_)[0] < (*value_range_)[1])))
    config.refuse("data.value_range", "give the values of black and of white, as in [0, 4095].");

  const std::vector<data::ImageInfo> images = inspect_some(count, path_of);
  if (!value_range_) warn_of_range(context, images);
  if (!channels_) {
    // The commonest number, so that it is the odd image that gets the error.
    std::map<int, int> votes{{3, 0}};
    for (const data::ImageInfo& image : images) ++votes[image.channels == 1 ? 3 : image.channels];
    channels_ =
        std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
    if (mean_ && mean_->size() > 1) channels_ = mean_->size();
    if (*channels_ != 3) context.note(fmt::format("The images have {} channels.", *channels_));
  }
  // ImageNet's, and for other bands the mean of those.
  if (!mean_) mean_ = *channels_ == 3 ? std::vector{0.485, 0.456, 0.406} : std::vector{0.449};
  if (!std_) std_ = *channels_ == 3 ? std::vector{0.229, 0.224, 0.225} : std::vector{0.226};

  const auto channels = static_cast<int>(*channels_);
  data::ImageOptions options{.height = static_cast<int>(sides[0]),
                             .width = static_cast<int>(sides[1]),
                             .pixels = {.channels = channels},
                             .mean = for_each_channel(context, "data.mean", *mean_, channels),
                             .std = for_each_channel(context, "data.std", *std_, channels)};
  if (value_range_) options.pixels.value_range = {(*value_range_)[0], (*value_range_)[1]};
  return options;
}

}  // namespace lockstep::trainer
