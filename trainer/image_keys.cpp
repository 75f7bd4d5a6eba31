#include "image_keys.h"

#include <bit>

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

// Whether a range of the config's would leave nothing to see, or is one of too few bits.
bool misses(data::ValueRange range, data::ValueRange values) {
  const bool is_bit_depth = range.low == 0 && range.high >= 255 &&
                            std::has_single_bit(static_cast<uint64_t>(range.high) + 1);
  if (is_bit_depth && values.high > 4 * range.high) return true;
  return values.low < values.high &&
         (values.high < std::lerp(range.low, range.high, 1.0 / 256) || values.low > range.high);
}

// A mean and a std of the user's own may bring any values to the scale that a model wants.
bool are_normalised(data::ValueRange values, double white, const data::ImageOptions& options) {
  const auto [least_mean, most_mean] = std::ranges::minmax(options.mean);
  const auto [least_std, most_std] = std::ranges::minmax(options.std);
  return (values.high - values.low) / white >= 2 * least_std &&
         values.high / white <= most_mean + (16 * most_std) &&
         values.low / white >= least_mean - (16 * most_std);
}

// Images of 8 bits are made to be looked at, so only the others are in doubt. Returns whether there
// are any.
bool check_range(const Config& config, const std::vector<data::ImageInfo>& images,
                 const data::ImageOptions& options) {
  std::map<double, data::ValueRange> by_white;
  for (const data::ImageInfo& image : images) {
    if (image.white > 1 && image.white <= 255) continue;
    data::ValueRange& all = by_white.emplace(image.white, image.values).first->second;
    all = {std::min(all.low, image.values.low), std::max(all.high, image.values.high)};
  }
  for (const auto& [white, values] : by_white) {
    const auto& range = options.pixels.value_range;
    if (range ? !misses(*range, values)
              : values.suits(white) || are_normalised(values, white, options))
      continue;
    const data::ValueRange used = range.value_or(data::ValueRange{0, white});
    const double top =
        values.high > 1 ? std::exp2(std::ceil(std::log2(values.high + 1))) - 1 : values.high;
    config.refuse(
        "data.value_range",
        fmt::format("images have values from {:g} to {:g}, which do not fit a black of {} and a "
                    "white of {}. Set this to their range, such as [{:g}, {:.10g}], or take them "
                    "as they are with data.check_range=false.",
                    values.low, values.high, used.low, used.high,
                    std::min(std::floor(values.low), 0.0), top));
  }
  return !by_white.empty();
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
  for (const Key& key : {keys.add("data.image_size", &side_).at_least(4).at_most(4096),
                         keys.add("data.image_size", &sides_).at_least(4).at_most(4096),
                         keys.add("data.channels", &channels_).at_least(1).at_most(512),
                         keys.add("data.value_range", &value_range_),
                         keys.add("data.check_range", &checks_range_).formerly("false"),
                         keys.add("data.background", &background_)
                             .one_of({"none", "white", "black"})
                             .formerly("none"),
                         keys.add("data.mean", &mean_), keys.add("data.std", &std_).above(0)}) {
    key.saved_with_weights();
    if (!formats.empty()) key.when("data.format", formats);
  }
}

data::ImageOptions ImageKeys::options(Context& context, int64_t count, const PathOf& path_of,
                                      bool is_stretched) {
  const Config& config = context.config();
  const std::vector<int64_t> sides = sides_.value_or(std::vector{side_, side_});
  if (sides.size() != 2) config.refuse("data.image_size", "give one number, or [height, width].");
  if (value_range_ && (value_range_->size() != 2 || !((*value_range_)[0] < (*value_range_)[1])))
    config.refuse("data.value_range", "give the values of black and of white, as in [0, 4095].");

  const std::vector<data::ImageInfo> images = inspect_some(count, path_of);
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
  if (background_ == "none") options.pixels.background = data::Background::none;
  if (background_ == "white") options.pixels.background = data::Background::white;
  if (background_ == "black") options.pixels.background = data::Background::black;
  // Where the images that were looked at have 8 bits, a deeper one is checked when it is loaded.
  if (checks_range_ && !is_stretched)
    options.pixels.check_range = !check_range(config, images, options);
  all_have_the_size_ =
      !images.empty() && std::ranges::all_of(images, [&](const data::ImageInfo& image) {
        return image.height == options.height && image.width == options.width;
      });
  return options;
}

}  // namespace lockstep::trainer
