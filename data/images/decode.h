#pragma once

#include <functional>
#include <stdexcept>
#include <string_view>

#include <lockstep/data/images/image.h>

namespace lockstep::data {

inline constexpr int64_t kMostPixels = int64_t{1} << 27;

struct BadImage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Whether a file's first 12 bytes are those of a JPEG, a PNG or a WebP.
bool looks_like_image(std::string_view start);

struct Decoded {
  Image image;
  /// Where the chosen box lies in `image`, which need not be the whole picture.
  Box box;
};

/// Decodes by content, to upright RGB. `choose` is told the upright size and picks the box that is
/// needed, so that a JPEG's other pixels can be skipped. Throws BadImage.
Decoded decode(std::string_view bytes, const std::function<Box(int width, int height)>& choose);

/// The orientation, from 1 to 8, in an EXIF block. It is 1 if the block is absent or damaged.
int exif_orientation(std::string_view exif);

/// Undoes an EXIF orientation.
Image upright(Image image, int orientation);

}  // namespace lockstep::data
