#pragma once

#include <optional>

#include <lockstep/data/images/decode.h>
#include <lockstep/data/random.h>

namespace lockstep::data {

enum class Augment {
  none,      ///< The shorter side to size / 0.875, then the centre.
  basic,     ///< A random resized crop, and a flip.
  imagenet,  ///< Those, then RandAugment and erasing.
};

struct ImageOptions {
  int size = 224;
  Augment augment = Augment::none;
};

/// Decodes and transforms an image, and writes size × size × 3 floats with ImageNet's
/// normalisation.
void load_image(std::string_view bytes, const ImageOptions& options, Random& random, float* target);

/// 8% to all of the area, with sides in a ratio from 3:4 to 4:3.
Box random_crop(int width, int height, Random& random);

/// In one case of four, 2% to a third of the area.
std::optional<Box> random_erasure(int size, Random& random);

/// timm's rand-m9-mstd0.5-inc1.
void rand_augment(Image& image, Random& random);

}  // namespace lockstep::data
