#pragma once

#include <functional>
#include <string_view>

#include <lockstep/data/images/raster.h>

// Everything here decodes by content, and throws BadImage.
namespace lockstep::data {

/// These need a file's first 18 bytes.
bool looks_like_image(std::string_view start);
bool is_jpeg(std::string_view start);
bool is_tiff(std::string_view start);

/// A picture of any format, upright.
Raster decode_raster(std::string_view bytes);

/// The size that `decode_raster` would give.
Box upright_size(std::string_view bytes);

struct Decoded {
  Image image;
  /// Where the chosen box lies in `image`, which need not be the whole picture.
  Box box;
};

/// `choose` is told the upright size and picks the box that is needed, so that the other pixels can
/// be skipped.
Decoded decode_jpeg(std::string_view bytes,
                    const std::function<Box(int width, int height)>& choose);

Raster decode_tiff(std::string_view bytes);
Raster decode_bmp(std::string_view bytes);

/// The orientation, from 1 to 8. As in Pillow, XMP counts where EXIF has none, and then it is 1.
int orientation_in(std::string_view exif, std::string_view xmp);

/// Undoes an EXIF or TIFF orientation.
Raster upright(Raster raster, int orientation);
Image upright(Image image, int orientation);

}  // namespace lockstep::data
