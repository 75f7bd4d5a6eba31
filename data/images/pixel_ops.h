#pragma once

#include <lockstep/data/images/image.h>

namespace lockstep::data {

/// The operations of RandAugment, in timm's "increasing" set, where a larger magnitude does more.
enum class Op {
  auto_contrast,
  equalize,
  invert,
  rotate,
  posterize,
  solarize,
  solarize_add,
  color,
  contrast,
  brightness,
  sharpness,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
};
inline constexpr int kOps = 15;

/// The magnitude goes from 0 to 10. Operations that have a direction take the other if `negated`.
/// The arithmetic is Pillow's.
void apply(Op op, double magnitude, bool negated, Image& image);

}  // namespace lockstep::data
