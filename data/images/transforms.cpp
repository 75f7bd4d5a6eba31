#include "transforms.h"

#include <algorithm>
#include <array>

#include <lockstep/data/images/pixel_ops.h>

namespace lockstep::data {
namespace {

constexpr std::array<float, 3> kMean{0.485F, 0.456F, 0.406F};
constexpr std::array<float, 3> kStd{0.229F, 0.224F, 0.225F};

// Halves go to the even neighbour, as in Python.
int rounded(double value) { return static_cast<int>(std::nearbyint(value)); }

struct BoxRule {
  double least_area;
  double most_area;
  double widest;
  /// How much of each side has to be left over.
  int spare;
};

std::optional<Box> random_box(int width, int height, const BoxRule& rule, Random& random) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = random.uniform(rule.least_area, rule.most_area) * width * height;
    const double ratio = std::pow(rule.widest, random.uniform(-1, 1));
    const int across = rounded(std::sqrt(area * ratio));
    const int down = rounded(std::sqrt(area / ratio));
    if (across < 1 || down < 1 || across + rule.spare > width || down + rule.spare > height)
      continue;
    return Box{random.up_to(width - across), random.up_to(height - down), across, down};
  }
  return {};
}

Image centre_crop(std::string_view bytes, int size) {
  const auto [image, box] =
      decode(bytes, [](int width, int height) { return Box{0, 0, width, height}; });
  const auto shorter = static_cast<int64_t>(size / 0.875);
  const auto scaled = [&, least = std::min(box.width, box.height)](int side) {
    return static_cast<int>(std::min<int64_t>(shorter * side / least, INT32_MAX));
  };
  const int width = scaled(box.width);
  const int height = scaled(box.height);
  return resize(image, box, width, height,
                {rounded((width - size) / 2.0), rounded((height - size) / 2.0), size, size});
}

Image random_view(std::string_view bytes, int size, Random& random) {
  const auto [source, box] =
      decode(bytes, [&](int width, int height) { return random_crop(width, height, random); });
  Image image = resize(source, box, size, size, {0, 0, size, size});
  if (!random.chance(0.5)) return image;
  constexpr int kMirrored = 2;
  return upright(std::move(image), kMirrored);
}

void normalize(const Image& image, float* target) {
  std::array<std::array<float, 256>, 3> tables{};
  for (size_t channel = 0; channel < 3; ++channel) {
    for (size_t value = 0; value < 256; ++value) {
      tables[channel][value] = (static_cast<float>(value) / 255 - kMean[channel]) / kStd[channel];
    }
  }
  for (size_t at = 0; at < image.pixels.size(); at += 3) {
    for (size_t channel = 0; channel < 3; ++channel) {
      target[at + channel] = tables[channel][image.pixels[at + channel]];
    }
  }
}

}  // namespace

Box random_crop(int width, int height, Random& random) {
  constexpr double kWidest = 4.0 / 3;
  if (const auto box = random_box(width, height, {0.08, 1, kWidest, 0}, random)) return *box;
  const int across = std::min(width, rounded(height * kWidest));
  const int down = std::min(height, rounded(width * kWidest));
  return {(width - across) / 2, (height - down) / 2, across, down};
}

std::optional<Box> random_erasure(int size, Random& random) {
  if (!random.chance(0.25)) return {};
  return random_box(size, size, {0.02, 1.0 / 3, 1 / 0.3, 1}, random);
}

void rand_augment(Image& image, Random& random) {
  for (int draw = 0; draw < 2; ++draw) {
    const auto op = static_cast<Op>(random.up_to(kOps - 1));
    if (!random.chance(0.5)) continue;
    const double magnitude = std::clamp(9 + (0.5 * random.normal()), 0.0, 10.0);
    apply(op, magnitude, random.chance(0.5), image);
  }
}

void load_image(std::string_view bytes, const ImageOptions& options, Random& random,
                float* target) {
  const int size = options.size;
  Image image = options.augment == Augment::none ? centre_crop(bytes, size)
                                                 : random_view(bytes, size, random);
  if (options.augment == Augment::imagenet) rand_augment(image, random);
  normalize(image, target);
  if (options.augment != Augment::imagenet) return;
  const Box box = random_erasure(size, random).value_or(Box{});
  for (int64_t y = box.y; y < box.y + box.height; ++y) {
    std::generate_n(target + (3 * ((y * size) + box.x)), 3 * box.width,
                    [&] { return random.normal(); });
  }
}

}  // namespace lockstep::data
