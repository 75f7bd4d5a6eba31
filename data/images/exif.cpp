#include <algorithm>
#include <cstring>

#include <lockstep/data/images/decode.h>

namespace lockstep::data {

int orientation_in(std::string_view exif, std::string_view xmp) {
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  const bool big_endian = exif.starts_with("MM");
  const auto number = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t byte = 0; byte < bytes && offset + bytes <= exif.size(); ++byte) {
      value = (value << 8) |
              static_cast<uint8_t>(exif[offset + (big_endian ? byte : bytes - 1 - byte)]);
    }
    return value;
  };
  // The first directory is a count, then entries of 12 bytes: tag, type, count, value.
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + (12 * index);
    const size_t value = number(entry + 8, 2);
    if (number(entry, 2) == 0x0112 && value >= 1 && value <= 8) return static_cast<int>(value);
  }
  for (const std::string_view start : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(start);
    if (at == std::string_view::npos || at + start.size() == xmp.size()) continue;
    const int value = xmp[at + start.size()] - '0';
    if (value >= 1 && value <= 8) return value;
  }
  return 1;
}

Raster upright(Raster raster, int orientation) {
  if (orientation == 1) return raster;
  const bool transposed = orientation >= 5;
  const bool mirror_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirror_y =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Raster result = raster;
  result.orientation = orientation;
  if (transposed) std::swap(result.width, result.height);
  const auto move_pixels = [&](auto pixel_bytes) {
    for (int y = 0; y < raster.height; ++y) {
      for (int x = 0; x < raster.width; ++x) {
        const uint8_t* const pixel =
            raster.at(mirror_x ? raster.width - 1 - x : x, mirror_y ? raster.height - 1 - y : y);
        std::memcpy(transposed ? result.at(y, x) : result.at(x, y), pixel, pixel_bytes);
      }
    }
  };
  // Every second training image is mirrored, so the usual size is made known to the compiler.
  raster.pixel_bytes() == 3 ? move_pixels(std::integral_constant<size_t, 3>())
                            : move_pixels(raster.pixel_bytes());
  return result;
}

Image upright(Image image, int orientation) {
  return to_rgb(upright(Raster(std::move(image)), orientation));
}

}  // namespace lockstep::data
