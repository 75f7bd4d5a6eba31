#pragma once

#include <lockstep/data/images/raster.h>

namespace lockstep::data {

Raster decode_png(std::string_view bytes);

/// The file of 8-bit pixels that are grey or RGB.
std::string write_png(const uint8_t* pixels, int64_t width, int64_t height, int64_t channels);

}  // namespace lockstep::data
