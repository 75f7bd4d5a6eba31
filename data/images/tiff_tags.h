#pragma once

#include <tiffio.h>

#include <string_view>

#include <lockstep/data/images/raster.h>

namespace lockstep::data {

/// Throws BadImage for a tag of the current page that is neither read nor known to be harmless.
void refuse_unknown_tags(TIFF* tiff);

/// It is empty if the page has no such tag.
std::string_view text_tag(TIFF* tiff, uint32_t tag);

/// Gives the raster what GDAL's tags say of its values.
void read_gdal_tags(TIFF* tiff, Raster& raster);

}  // namespace lockstep::data
