#include "augmentation.h"

#include <numbers>

#include <lockstep/data/rotation.h>

namespace lockstep::trainer::segment {
namespace {

constexpr double kDegree = std::numbers::pi / 180;

// Each of the four changes is made in one case of two, with mmsegmentation's ranges. Together they
// are one affine map of a colour, so the pixels are visited once.
void jitter_colours(const at::Tensor& pixels, int64_t first, int64_t bands, data::ValueRange range,
                    data::Random& random) {
  const auto sometimes = [&](double neutral, double reach) {
    const double drawn = random.uniform(neutral - reach, neutral + reach);
    return static_cast<float>(random.chance(0.5) ? drawn : neutral);
  };
  const float contrast = sometimes(1, 0.5);
  const auto black = static_cast<float>(range.low);
  const auto white = static_cast<float>(range.high);
  const float offset = black + (contrast * ((sometimes(0, 32.0 / 255) * (white - black)) - black));
  const float saturation = sometimes(1, 0.5);
  const float hue = sometimes(0, 36 * kDegree);
  // A change of hue is a turn around the axis of the greys.
  const float along = contrast * saturation * std::cos(hue);
  const float across = contrast * saturation * std::sin(hue) / std::numbers::sqrt3_v<float>;
  const float of_sum = (contrast - along) / 3;
  // Floats may lie beyond black and white, and are then left unclipped.
  const auto [least, most] = pixels.permute({1, 2, 0}).aminmax();
  const float low = least.item<float>() < black ? -INFINITY : black;
  const float high = most.item<float>() > white ? INFINITY : white;
  const auto clip = [=](float value) { return std::min(std::max(value, low), high); };

  const int64_t channels = pixels.size(0);
  float* pixel = pixels.data_ptr<float>() + first;
  for (int64_t left = pixels.numel() / channels; left > 0; --left, pixel += channels) {
    if (bands != 3) {
      for (int64_t band = 0; band < bands; ++band)
        pixel[band] = clip((contrast * pixel[band]) + offset);
      continue;
    }
    const auto [red, green, blue] = std::array{pixel[0], pixel[1], pixel[2]};
    const float grey = (of_sum * (red + green + blue)) + offset;
    pixel[0] = clip(grey + (along * red) + (across * (blue - green)));
    pixel[1] = clip(grey + (along * green) + (across * (red - blue)));
    pixel[2] = clip(grey + (along * blue) + (across * (green - red)));
  }
}

// An image that lies channels-last, and its labels.
struct Canvas {
  Canvas(const at::Tensor& image, const at::Tensor& mask)
      : size(size_of(mask)),
        channels(image.numel() / size.pixels()),
        pixels(image.data_ptr<float>()),
        labels(mask.data_ptr<int16_t>()) {}

  float* pixel(int64_t y, int64_t x) const { return pixels + (((y * size.width) + x) * channels); }
  int16_t& label(int64_t y, int64_t x) const { return labels[(y * size.width) + x]; }

  Size size;
  int64_t channels;
  float* pixels;
  int16_t* labels;
};

struct Motion {
  bool mirrors;
  bool turns_over;
  double angle;
};

void copy_flipped(const Canvas& from, const Canvas& to, const Motion& motion) {
  const auto [height, width] = from.size;
  for (int64_t y = 0; y < height; ++y) {
    const int64_t row = motion.turns_over ? height - 1 - y : y;
    if (!motion.mirrors) {
      std::copy_n(from.pixel(row, 0), width * from.channels, to.pixel(y, 0));
      std::copy_n(&from.label(row, 0), width, &to.label(y, 0));
      continue;
    }
    std::reverse_copy(&from.label(row, 0), &from.label(row, 0) + width, &to.label(y, 0));
    for (int64_t channel = 0; channel < from.channels; ++channel) {
      for (int64_t x = 0; x < width; ++x)
        to.pixel(y, x)[channel] = from.pixel(row, width - 1 - x)[channel];
    }
  }
}

// Around the middles of both. The image is interpolated bilinearly.
void copy_rotated(const Canvas& from, const Canvas& to, const Motion& motion) {
  const auto last_x = static_cast<double>(from.size.width - 1);
  const auto last_y = static_cast<double>(from.size.height - 1);
  const data::Rotation rotation({last_x / 2, last_y / 2}, motion.angle);
  const auto from_middle = [](int64_t place, int64_t side, bool flips) {
    return static_cast<double>((2 * place) - (side - 1)) * (flips ? -0.5 : 0.5);
  };
  for (int64_t y = 0; y < to.size.height; ++y) {
    const double down = from_middle(y, to.size.height, motion.turns_over);
    for (int64_t x = 0; x < to.size.width; ++x) {
      const double across = from_middle(x, to.size.width, motion.mirrors);
      const auto [u, v] = rotation.source_of(across, down);
      if (u <= -0.5 || u >= last_x + 0.5 || v <= -0.5 || v >= last_y + 0.5) continue;
      const auto left = static_cast<int64_t>(u);
      const auto top = static_cast<int64_t>(v);
      const auto of_right =
          static_cast<float>(std::clamp(u, 0.0, last_x) - static_cast<double>(left));
      const auto of_below =
          static_cast<float>(std::clamp(v, 0.0, last_y) - static_cast<double>(top));
      const int64_t right = of_right > 0 ? from.channels : 0;
      const float* const above = from.pixel(top, left);
      const float* const below = of_below > 0 ? from.pixel(top + 1, left) : above;
      for (int64_t c = 0; c < from.channels; ++c) {
        const float upper = above[c] + (of_right * (above[c + right] - above[c]));
        const float lower = below[c] + (of_right * (below[c + right] - below[c]));
        to.pixel(y, x)[c] = upper + (of_below * (lower - upper));
      }
      to.label(y, x) = from.label(top + (of_below > 0.5 ? 1 : 0), left + (of_right > 0.5 ? 1 : 0));
    }
  }
}

}  // namespace

void Augmentation::declare(Keys& keys) {
  for (const Key& key :
       {keys.add("data.augment", &preset_).one_of({"none", "basic"}),
        keys.add("data.scale", &scale_).at_least(0.01).at_most(16),
        keys.add("data.largest_class_share", &largest_class_share_).above(0).at_most(1),
        keys.add("data.horizontal_flip", &horizontal_flip_),
        keys.add("data.vertical_flip", &vertical_flip_),
        keys.add("data.rotation", &rotation_).at_least(0).at_most(180),
        keys.add("data.color_jitter", &color_jitter_)})
    key.when("data.format", {"masks"});
}

void Augmentation::open(const Config& config) {
  const bool basic = preset_ == "basic";
  scale_ = scale_.value_or(basic ? std::vector{0.5, 2.0} : std::vector{1.0, 1.0});
  horizontal_flip_ = horizontal_flip_.value_or(basic);
  color_jitter_ = color_jitter_.value_or(basic);
  if (scale_->size() != 2 || scale_->front() > scale_->back())
    config.refuse("data.scale", "give the least and the largest factor, as in [0.5, 2].");
}

// It looks for a crop that no class fills, and takes the tenth if there is none.
std::pair<data::Region, at::Tensor> Augmentation::choose_crop(const Scene& scene, Size scaled,
                                                              Size wanted, int64_t classes,
                                                              data::Random& random) const {
  const Size size{std::min(wanted.height, scaled.height), std::min(wanted.width, scaled.width)};
  for (int attempt = 1;; ++attempt) {
    const data::Region crop{random.up_to(static_cast<int>(scaled.height - size.height)),
                            random.up_to(static_cast<int>(scaled.width - size.width)), size.height,
                            size.width};
    const at::Tensor labels = resize_labels(scene.labels, scaled, crop);
    if (largest_class_share_ == 1 || size == scaled || attempt == 10) return {crop, labels};
    const std::vector<int64_t> counts = count_pixels(labels, classes);
    const auto largest = static_cast<double>(*std::max_element(counts.begin(), counts.end() - 1));
    if (largest < largest_class_share_ * static_cast<double>(size.pixels() - counts.back()))
      return {crop, labels};
  }
}

void Augmentation::apply(const Scene& scene, const Preparation& preparation, int64_t dates,
                         int64_t classes, data::Random& random, const at::Tensor& pixels,
                         const at::Tensor& labels) const {
  const double factor = std::lerp(scale_->front(), scale_->back(), random.uniform(0, 1));
  Size scaled = preparation.resized(scene.size);
  for (int64_t* side : {&scaled.height, &scaled.width})
    *side = std::max<int64_t>(std::llround(factor * static_cast<double>(*side)), 1);
  const auto [crop, cropped_labels] = choose_crop(scene, scaled, preparation.size, classes, random);

  const at::Tensor cropped = scene.pixels(scaled, crop);
  const data::ValueRange range = preparation.range_of(scene);
  const int64_t bands = cropped.size(0) / dates;
  for (int64_t date = 0; *color_jitter_ && date < dates; ++date)
    jitter_colours(cropped, date * bands, bands, range, random);
  preparation.normalizer(range)(cropped);

  const Canvas from(cropped, cropped_labels);
  const Canvas to(pixels, labels);
  const Motion motion{*horizontal_flip_ && random.chance(0.5), vertical_flip_ && random.chance(0.5),
                      random.chance(0.5) ? rotation_ * kDegree * random.uniform(-1, 1) : 0};
  if (motion.angle != 0 || from.size != to.size) {
    std::fill_n(to.pixels, pixels.numel(), 0.0F);
    std::fill_n(to.labels, labels.numel(), kIgnored);
  }
  (motion.angle != 0 ? copy_rotated : copy_flipped)(from, to, motion);
}

}  // namespace lockstep::trainer::segment
