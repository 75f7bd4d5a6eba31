#pragma once

#include <lockstep/data/images/raster.h>

namespace lockstep::data {

Raster decode_png(std::string_view bytes);
Box png_size(std::string_view bytes);

/// The file of pixels that are grey or RGB, with `depth` bytes a channel.
std::string write_png(const void* pixels, int64_t width, int64_t height, int64_t channels,
                      Raster::Depth depth);

}  // namespace lockstep::data
