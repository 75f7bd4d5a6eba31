#include "pixel_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include <lockstep/data/rotation.h>

namespace lockstep::data {
namespace {

using Table = std::array<uint8_t, 256>;
using Histogram = std::array<int, 256>;

// What comes in from outside the picture: ImageNet's mean, which normalises to zero.
constexpr std::array<uint8_t, 3> kFill{124, 116, 104};

uint8_t clip(float value) { return static_cast<uint8_t>(std::clamp(value, 0.0F, 255.0F)); }

template <class Function>
Table table_of(const Function& function) {
  Table table{};
  for (int value = 0; value < 256; ++value)
    table[value] = static_cast<uint8_t>(std::clamp<int>(function(value), 0, 255));
  return table;
}

template <class Function>
void map_values(Image& image, const Function& function) {
  const Table table = table_of(function);
  for (uint8_t& value : image.pixels) value = table[value];
}

void map_channels(Image& image, Table (*table_for)(const Histogram&, int lowest, int highest)) {
  for (size_t channel = 0; channel < 3; ++channel) {
    Histogram histogram{};
    for (size_t at = channel; at < image.pixels.size(); at += 3) ++histogram[image.pixels[at]];
    int lowest = 0;
    int highest = 255;
    while (histogram[lowest] == 0) ++lowest;
    while (histogram[highest] == 0) --highest;
    if (lowest == highest) continue;
    const Table table = table_for(histogram, lowest, highest);
    for (size_t at = channel; at < image.pixels.size(); at += 3)
      image.pixels[at] = table[image.pixels[at]];
  }
}

Table stretched(const Histogram& /*histogram*/, int lowest, int highest) {
  const double scale = 255.0 / (highest - lowest);
  return table_of([&](int value) { return static_cast<int>((value * scale) - (lowest * scale)); });
}

Table equalized(const Histogram& histogram, int /*lowest*/, int highest) {
  Histogram below{};
  std::exclusive_scan(histogram.begin(), histogram.end(), below.begin(), 0);
  const int step = below[highest] / 255;
  return table_of(
      [&](int value) { return step == 0 ? value : (below[value] + (step / 2)) / step; });
}

int grey(const uint8_t* pixel) {
  return ((pixel[0] * 19595) + (pixel[1] * 38470) + (pixel[2] * 7471) + 0x8000) >> 16;
}

// Each enhancement moves the image towards a dull version of itself, or away from it.
uint8_t blend(int dull, int value, float factor) {
  return clip(static_cast<float>(dull) + (factor * static_cast<float>(value - dull)));
}

void enhance_color(Image& image, float factor) {
  for (size_t at = 0; at < image.pixels.size(); at += 3) {
    uint8_t* const pixel = &image.pixels[at];
    const int dull = grey(pixel);
    for (int channel = 0; channel < 3; ++channel)
      pixel[channel] = blend(dull, pixel[channel], factor);
  }
}

void enhance_contrast(Image& image, float factor) {
  int64_t sum = 0;
  for (size_t at = 0; at < image.pixels.size(); at += 3) sum += grey(&image.pixels[at]);
  const auto mean =
      static_cast<int>(std::lround(static_cast<double>(sum) / image.width / image.height));
  map_values(image, [&](int value) { return blend(mean, value, factor); });
}

void enhance_sharpness(Image& image, float factor) {
  const Image original = image;
  for (int y = 1; y + 1 < image.height; ++y) {
    const uint8_t* const above = original.at(0, y - 1);
    const uint8_t* const row = original.at(0, y);
    const uint8_t* const below = original.at(0, y + 1);
    uint8_t* const target = image.at(0, y);
    const int end = 3 * (image.width - 1);
    for (int at = 3; at < end; ++at) {
      const auto three = [at](const uint8_t* line) {
        return line[at - 3] + line[at] + line[at + 3];
      };
      const int smooth = (three(above) + three(row) + three(below) + (4 * row[at]) + 6) / 13;
      target[at] = blend(smooth, row[at], factor);
    }
  }
}

// Output pixel (x, y) comes from (m0·x + m1·y + m2, m3·x + m4·y + m5), bicubically.
void warp(Image& image, const std::array<double, 6>& m) {
  using Pixel = float __attribute__((vector_size(16)));
  // A border of two repeated pixels spares the inner loop its checks.
  const int stride = image.width + 4;
  std::vector<Pixel> source;
  source.reserve(static_cast<size_t>(stride) * (image.height + 4));
  for (int y = -2; y < image.height + 2; ++y) {
    for (int x = -2; x < image.width + 2; ++x) {
      const uint8_t* const p =
          image.at(std::clamp(x, 0, image.width - 1), std::clamp(y, 0, image.height - 1));
      source.push_back(
          Pixel{static_cast<float>(p[0]), static_cast<float>(p[1]), static_cast<float>(p[2]), 0});
    }
  }
  const auto weights = [](double position) {
    const auto d = static_cast<float>(position - static_cast<int>(position));
    return Pixel{0, 1, 0, 0} +
           (d * (Pixel{-1, 0, 1, 0} + d * (Pixel{2, -2, 1, -1} + d * Pixel{-1, 1, -1, 1})));
  };
  for (int y = 0; y < image.height; ++y) {
    for (int x = 0; x < image.width; ++x) {
      const double u = (m[0] * (x + 0.5)) + (m[1] * (y + 0.5)) + m[2];
      const double v = (m[3] * (x + 0.5)) + (m[4] * (y + 0.5)) + m[5];
      uint8_t* const target = image.at(x, y);
      if (u < 0 || u >= image.width || v < 0 || v >= image.height) {
        std::ranges::copy(kFill, target);
        continue;
      }
      const double left = u + 0.5;
      const double top = v + 0.5;
      const Pixel across = weights(left);
      const Pixel down = weights(top);
      const Pixel* row = &source[(static_cast<size_t>(top) * stride) + static_cast<size_t>(left)];
      Pixel sum{};
      for (int tap = 0; tap < 4; ++tap, row += stride) {
        sum += down[tap] *
               (across[0] * row[0] + across[1] * row[1] + across[2] * row[2] + across[3] * row[3]);
      }
      for (int channel = 0; channel < 3; ++channel) target[channel] = clip(sum[channel] + 1e-3F);
    }
  }
}

void rotate(Image& image, double degrees) {
  warp(image, Rotation::by_degrees({image.width / 2.0, image.height / 2.0}, degrees).matrix());
}

}  // namespace

void apply(Op op, double magnitude, bool negated, Image& image) {
  const double level = magnitude / 10;
  const double amount = negated ? -level : level;
  const auto factor = static_cast<float>(std::max(0.1, 1 + (0.9 * amount)));
  const auto scaled = [&](int most) { return static_cast<int>(level * most); };
  switch (op) {
    case Op::auto_contrast:
      return map_channels(image, stretched);
    case Op::equalize:
      return map_channels(image, equalized);
    case Op::invert:
      return map_values(image, [](int value) { return 255 - value; });
    case Op::rotate:
      return rotate(image, 30 * amount);
    case Op::posterize:
      return map_values(image, [&](int value) { return value & (0xFF << (4 + scaled(4))); });
    case Op::solarize:
      return map_values(image,
                        [&](int value) { return value < 256 - scaled(256) ? value : 255 - value; });
    case Op::solarize_add:
      return map_values(image,
                        [&](int value) { return value < 128 ? value + scaled(110) : value; });
    case Op::color:
      return enhance_color(image, factor);
    case Op::contrast:
      return enhance_contrast(image, factor);
    case Op::brightness:
      return map_values(image, [&](int value) { return blend(0, value, factor); });
    case Op::sharpness:
      return enhance_sharpness(image, factor);
    case Op::shear_x:
      return warp(image, {1, 0.3 * amount, 0, 0, 1, 0});
    case Op::shear_y:
      return warp(image, {1, 0, 0, 0.3 * amount, 1, 0});
    case Op::translate_x:
      return warp(image, {1, 0, 0.45 * amount * image.width, 0, 1, 0});
    case Op::translate_y:
      return warp(image, {1, 0, 0, 0, 1, 0.45 * amount * image.height});
  }
}

}  // namespace lockstep::data
