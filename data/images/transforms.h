#pragma once

#include <lockstep/data/images/decode.h>
#include <lockstep/data/random.h>

namespace lockstep::data {

/// Decodes and transforms an image, and writes height × width × channels floats.
void transform_image(std::string_view bytes, const ImageOptions& options, Random& random,
                     float* target);

/// 8% to all of the area, with sides in a ratio from 3/4 to 4/3 times `aspect`.
Box random_crop(int width, int height, Random& random, double aspect = 1);

/// In one case of four, 2% to a third of the area.
std::optional<Box> random_erasure(int width, int height, Random& random);

/// timm's rand-m9-mstd0.5-inc1.
void rand_augment(Image& image, Random& random);

}  // namespace lockstep::data
