#include "transforms.h"

#include <algorithm>
#include <array>

#include <lockstep/data/images/pixel_ops.h>
#include <lockstep/data/rotation.h>

namespace lockstep::data {
namespace {

// Halves go to the even neighbour, as in Python.
int rounded(double value) { return static_cast<int>(std::nearbyint(value)); }

struct BoxRule {
  double least_area;
  double most_area;
  double widest;
  /// How much of each side has to be left over.
  int spare;
  double aspect = 1;
};

std::optional<Box> random_box(int width, int height, const BoxRule& rule, Random& random) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = random.uniform(rule.least_area, rule.most_area) * width * height;
    const double ratio = rule.aspect * std::pow(rule.widest, random.uniform(-1, 1));
    const int across = rounded(std::sqrt(area * ratio));
    const int down = rounded(std::sqrt(area / ratio));
    if (across < 1 || down < 1 || across + rule.spare > width || down + rule.spare > height)
      continue;
    return Box{random.up_to(width - across), random.up_to(height - down), across, down};
  }
  return {};
}

Box choose_box(int width, int height, const ImageOptions& options, Random& random) {
  if (options.augment == Augment::none) return {0, 0, width, height};
  return random_crop(width, height, random, static_cast<double>(options.width) / options.height);
}

// The size that a box is scaled to, and the part of that which is kept.
struct Scaling {
  Scaling(Box box, const ImageOptions& options) : width(options.width), height(options.height) {
    if (options.augment == Augment::none) {
      const bool fits = box.width == width && box.height == height;
      const double kept = options.crop_pct.value_or(fits ? 1 : 0.875);
      const auto wide = static_cast<int64_t>(options.width / kept);
      const auto high = static_cast<int64_t>(options.height / kept);
      width = static_cast<int>(std::clamp<int64_t>(high * box.width / box.height, wide, INT32_MAX));
      height =
          static_cast<int>(std::clamp<int64_t>(wide * box.height / box.width, high, INT32_MAX));
    }
    window = {rounded((width - options.width) / 2.0), rounded((height - options.height) / 2.0),
              options.width, options.height};
  }

  int width;
  int height;
  Box window;
};

bool mirrors(const ImageOptions& options, Random& random) {
  return options.augment != Augment::none && random.chance(0.5);
}

// From the crop on, for an image of the right size.
void finish_rgb(Image image, const ImageOptions& options, Random& random, float* target) {
  constexpr int kMirrored = 2;
  if (mirrors(options, random)) image = upright(std::move(image), kMirrored);
  if (options.augment == Augment::imagenet) rand_augment(image, random);
  std::array<std::array<float, 256>, 3> tables{};
  for (size_t channel = 0; channel < 3; ++channel) {
    for (size_t value = 0; value < 256; ++value) {
      tables[channel][value] =
          (static_cast<float>(value) / 255 - options.mean[channel]) / options.std[channel];
    }
  }
  for (size_t at = 0; at < image.pixels.size(); at += 3) {
    for (size_t channel = 0; channel < 3; ++channel) {
      target[at + channel] = tables[channel][image.pixels[at + channel]];
    }
  }
}

void transform_rgb(const Decoded& decoded, const ImageOptions& options, Random& random,
                   float* target) {
  const Scaling to(decoded.box, options);
  finish_rgb(resize(decoded.image, decoded.box, to.width, to.height, to.window), options, random,
             target);
}

// The floats of a transformed image.
struct Canvas {
  float* at(int64_t x, int64_t y) const { return values + (((y * width) + x) * channels); }

  float* values;
  int width;
  int height;
  int channels;
};

void mirror(const Canvas& canvas) {
  for (int y = 0; y < canvas.height; ++y) {
    for (int x = 0; x < canvas.width / 2; ++x)
      std::swap_ranges(canvas.at(x, y), canvas.at(x + 1, y), canvas.at(canvas.width - 1 - x, y));
  }
}

void turn_upside_down(const Canvas& canvas) {
  for (int y = 0; y < canvas.height / 2; ++y)
    std::swap_ranges(canvas.at(0, y), canvas.at(0, y + 1), canvas.at(0, canvas.height - 1 - y));
}

// Bilinear and anticlockwise. What comes in from outside is 0, which is the mean.
void rotate_canvas(const Canvas& canvas, double degrees) {
  std::vector<float> copy(canvas.values, canvas.at(0, canvas.height));
  const Canvas source{copy.data(), canvas.width, canvas.height, canvas.channels};
  std::fill_n(canvas.values, copy.size(), 0.0F);
  const Point centre{(canvas.width - 1) / 2.0, (canvas.height - 1) / 2.0};
  const Rotation rotation = Rotation::by_degrees(centre, degrees);
  for (int y = 0; y < canvas.height; ++y) {
    for (int x = 0; x < canvas.width; ++x) {
      const auto [u, v] = rotation.source_of(x - centre.x, y - centre.y);
      for (int corner = 0; corner < 4; ++corner) {
        const int from_x = static_cast<int>(std::floor(u)) + (corner % 2);
        const int from_y = static_cast<int>(std::floor(v)) + (corner / 2);
        if (from_x < 0 || from_x >= canvas.width || from_y < 0 || from_y >= canvas.height) continue;
        const auto weight =
            static_cast<float>((1 - std::abs(u - from_x)) * (1 - std::abs(v - from_y)));
        for (int channel = 0; channel < canvas.channels; ++channel)
          canvas.at(x, y)[channel] += weight * source.at(from_x, from_y)[channel];
      }
    }
  }
}

// In floats throughout, so that 16 bits stay 16. Only RandAugment needs 8.
void transform_raster(const Raster& raster, Box box, const ImageOptions& options, Random& random,
                      const Canvas& canvas) {
  const Scaling to(box, options);
  resize(RowReader(raster, options.pixels), box, to.width, to.height, to.window, canvas.values);
  float* const end = canvas.at(0, canvas.height);
  if (options.augment == Augment::imagenet) {
    Image image(canvas.width, canvas.height);
    std::transform(canvas.values, end, image.pixels.begin(), [](float value) {
      return static_cast<uint8_t>(std::lround(255 * std::clamp(value, 0.0F, 1.0F)));
    });
    return finish_rgb(std::move(image), options, random, canvas.values);
  }
  if (mirrors(options, random)) mirror(canvas);
  for (float* pixel = canvas.values; pixel != end; pixel += canvas.channels) {
    for (int channel = 0; channel < canvas.channels; ++channel)
      pixel[channel] = (pixel[channel] - options.mean[channel]) / options.std[channel];
  }
}

void crop_and_normalize(std::string_view bytes, const ImageOptions& options, Random& random,
                        const Canvas& canvas) {
  const auto choose = [&](int width, int height) {
    return choose_box(width, height, options, random);
  };
  const bool wants_rgb = options.pixels.channels == 3 && !options.pixels.value_range;
  if (wants_rgb && is_jpeg(bytes))
    return transform_rgb(decode_jpeg(bytes, choose), options, random, canvas.values);
  Raster raster = as_picture(decode_raster(bytes), options.pixels);
  const Box box = choose(raster.width, raster.height);
  if (wants_rgb && fits_rgb(raster))
    return transform_rgb({to_rgb(std::move(raster)), box}, options, random, canvas.values);
  transform_raster(raster, box, options, random, canvas);
}

}  // namespace

Box random_crop(int width, int height, Random& random, double aspect) {
  constexpr double kWidest = 4.0 / 3;
  if (const auto box = random_box(width, height, {0.08, 1, kWidest, 0, aspect}, random))
    return *box;
  const int across = std::clamp(rounded(height * kWidest * aspect), 1, width);
  const int down = std::clamp(rounded(width * kWidest / aspect), 1, height);
  return {(width - across) / 2, (height - down) / 2, across, down};
}

std::optional<Box> random_erasure(int width, int height, Random& random) {
  if (!random.chance(0.25)) return {};
  return random_box(width, height, {0.02, 1.0 / 3, 1 / 0.3, 1}, random);
}

void rand_augment(Image& image, Random& random) {
  for (int draw = 0; draw < 2; ++draw) {
    const auto op = static_cast<Op>(random.up_to(kOps - 1));
    if (!random.chance(0.5)) continue;
    const double magnitude = std::clamp(9 + (0.5 * random.normal()), 0.0, 10.0);
    apply(op, magnitude, random.chance(0.5), image);
  }
}

void transform_image(std::string_view bytes, const ImageOptions& options, Random& random,
                     float* target) {
  const Canvas canvas{target, options.width, options.height, options.pixels.channels};
  crop_and_normalize(bytes, options, random, canvas);
  if (options.vertical_flip && random.chance(0.5)) turn_upside_down(canvas);
  if (options.rotation > 0)
    rotate_canvas(canvas, random.uniform(-options.rotation, options.rotation));
  if (options.augment != Augment::imagenet) return;
  const Box box = random_erasure(options.width, options.height, random).value_or(Box{});
  for (int y = box.y; y < box.y + box.height; ++y)
    std::generate_n(canvas.at(box.x, y), 3 * box.width, [&] { return random.normal(); });
}

}  // namespace lockstep::data
