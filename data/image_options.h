#pragma once

#include <algorithm>
#include <optional>
#include <vector>

namespace lockstep::data {

/// Stored values, such as 0 and 4095 for a 12-bit sensor.
struct ValueRange {
  /// Whether an image with these values is neither nearly black nor far too bright, if `white`
  /// stands for 1. That is 1 itself for floats.
  bool suits(double white) const {
    const double reach = std::max(high, -low) / white;
    return reach == 0 || (reach >= (white > 1 ? 0.25 : 1.0 / 256) && reach <= 4);
  }

  double low = 0;
  double high = 1;
};

/// What transparent pixels are put on.
enum class Background { none, white, black };

/// How a file's pixels become numbers.
struct PixelOptions {
  /// Grey becomes RGB and RGB grey as needed, and alpha is dropped unless it is needed to make up
  /// this number. Any other difference is an error.
  int channels = 3;
  /// These values become 0 and 1, and those beyond are clipped. By default they are the ends of an
  /// integer type, and floats stay as they are.
  std::optional<ValueRange> value_range = {};
  /// Without a range, refuses a file of over 8 bits whose values do not suit its type.
  bool check_range = false;
  /// By default it is `none`, but an image whose shape is in alpha alone is refused.
  std::optional<Background> background = {};
};

/// Pillow's filters, which smooth an image that they shrink.
enum class Interpolation { bilinear, bicubic };

enum class Augment {
  none,      ///< Scales the image to cover the size / `crop_pct`, and takes the centre.
  basic,     ///< A random resized crop, and a horizontal flip.
  imagenet,  ///< Those, then RandAugment and erasing. It needs 3 channels.
};

/// What a classifier does to an image.
struct ImageOptions {
  int height = 224;
  int width = 224;
  PixelOptions pixels = {};
  /// One for each channel. These are ImageNet's.
  std::vector<float> mean = {0.485F, 0.456F, 0.406F};
  std::vector<float> std = {0.229F, 0.224F, 0.225F};
  Augment augment = Augment::none;
  /// Turns every second image upside down.
  bool vertical_flip = false;
  /// Rotates each image by up to so many degrees, either way.
  double rotation = 0;
  /// The part of each side that `Augment::none` keeps. By default it is 1 for an image that has the
  /// right size already, and otherwise 0.875.
  std::optional<double> crop_pct = {};
};

}  // namespace lockstep::data
