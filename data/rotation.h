#pragma once

#include <array>
#include <cmath>
#include <numbers>

namespace lockstep::data {

struct Point {
  double x;
  double y;
};

/// The geometry of turning an image anticlockwise. Interpolation is left to the caller, because
/// each transform has to match another library's.
class Rotation {
 public:
  Rotation(Point centre, double radians)
      : centre_(centre), cos_(std::cos(radians)), sin_(std::sin(radians)) {}

  static Rotation by_degrees(Point centre, double degrees) {
    return {centre, degrees * std::numbers::pi / 180};
  }

  /// The place in the source of the pixel that lies at this offset from the result's centre.
  Point source_of(double across, double down) const {
    return {centre_.x + (cos_ * across) - (sin_ * down),
            centre_.y + (sin_ * across) + (cos_ * down)};
  }

  /// The same as the two rows of an affine matrix, for a result with the source's centre.
  std::array<double, 6> matrix() const {
    const Point origin = source_of(-centre_.x, -centre_.y);
    return {cos_, -sin_, origin.x, sin_, cos_, origin.y};
  }

 private:
  Point centre_;
  double cos_;
  double sin_;
};

}  // namespace lockstep::data
