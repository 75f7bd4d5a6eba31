// What a raster shows, once its missing data and its alpha have been taken into account.
#include <algorithm>
#include <cmath>
#include <string>

#include <lockstep/data/images/raster.h>

namespace lockstep::data {
namespace {

using Colour = std::array<float, 3>;

void for_each_pixel(auto& raster, const auto& visit) {
  for (size_t at = 0; at < raster.bytes.size(); at += raster.pixel_bytes())
    visit(&raster.bytes[at]);
}

void check_values(const Raster& raster, const PixelOptions& options) {
  if (const auto& range = options.value_range) {
    if (raster.depth != Raster::uint8 || (range->low >= 0 && range->high <= raster.brightest() + 1))
      return;
    throw BadImage(
        "the image has 8 bits at most, and the value_range is for deeper ones. Use the "
        "original file, or set data.value_range to [0, " +
        std::to_string(std::lround(raster.brightest())) + "].");
  }
  if (raster.is_scaled) {
    throw BadImage(
        "this TIFF gives its values a scale or an offset, in GDAL_METADATA. Apply those with "
        "gdal_translate -unscale, or set data.value_range to the stored values of black and "
        "white.");
  }
  if (options.check_range && raster.depth != Raster::uint8 &&
      !stored_range(raster).suits(raster.white)) {
    throw BadImage(
        "this image has more than 8 bits, unlike the others, and its values do not suit the range "
        "of its type. Convert it, or set data.check_range=false.");
  }
}

// One channel of an 8-bit colour often has that value by chance, so there all of them must have it.
void blank_missing(Raster& raster) {
  const float missing = *raster.missing;
  if (!raster.palette.empty()) {
    if (missing >= 0 && missing < static_cast<float>(raster.palette.size()))
      raster.palette[static_cast<size_t>(missing)] = {};
    return;
  }
  const float blank = raster.depth == Raster::float32 ? NAN : 0;
  const bool by_pixel = raster.depth == Raster::uint8 && raster.colours() == 3;
  for_each_pixel(raster, [&](uint8_t* pixel) {
    if (by_pixel && (pixel[0] != pixel[1] || pixel[0] != pixel[2])) return;
    for (int band = 0; band < raster.colours(); ++band) {
      if (raster.get(pixel, band) == missing) raster.set(pixel, band, blank);
    }
  });
}

Colour colour_of(const Raster& raster, const uint8_t* pixel) {
  Colour colour{};
  if (!raster.palette.empty()) {
    std::ranges::copy(raster.palette_colour(raster.get(pixel, 0)), colour.begin());
    return colour;
  }
  for (int band = 0; band < 3; ++band)
    colour[band] = raster.get(pixel, std::min(band, raster.colours() - 1));
  return colour;
}

// Ink on a transparent layer has the colour of the transparent pixels, so only alpha has its shape.
bool is_ink(const Raster& raster) {
  const auto alpha = [&](const uint8_t* pixel) { return raster.get(pixel, raster.bands - 1); };
  const uint8_t* clearest = raster.at(0, 0);
  float least = alpha(clearest);
  float most = least;
  for_each_pixel(raster, [&](const uint8_t* pixel) {
    const float own = alpha(pixel);
    if (own < least) clearest = pixel;
    least = std::min(least, own);
    most = std::max(most, own);
  });
  if (least == most) return false;
  const Colour ink = colour_of(raster, clearest);
  int64_t visible = 0;
  int64_t inked = 0;
  for_each_pixel(raster, [&](const uint8_t* pixel) {
    if (alpha(pixel) == least) return;
    ++visible;
    if (colour_of(raster, pixel) == ink) ++inked;
  });
  return 10 * inked >= 9 * visible;
}

Raster on_background(const Raster& raster, Background background) {
  Raster result(raster.width, raster.height, raster.colours(), raster.depth);
  result.white = raster.brightest();
  const auto white = static_cast<float>(result.white);
  const float paper = background == Background::white ? white : 0;
  uint8_t* target = result.bytes.data();
  for_each_pixel(raster, [&](const uint8_t* pixel) {
    const Colour colour = colour_of(raster, pixel);
    const float cover = std::min(raster.get(pixel, raster.bands - 1) / white, 1.0F);
    for (int band = 0; band < result.bands; ++band) {
      const float value = std::lerp(paper, colour[band], cover);
      result.set(target, band, result.depth == Raster::float32 ? value : std::round(value));
    }
    target += result.pixel_bytes();
  });
  return result;
}

}  // namespace

Raster as_picture(Raster raster, const PixelOptions& options) {
  check_values(raster, options);
  if (raster.missing) blank_missing(raster);
  if (!raster.has_alpha || (options.channels == raster.bands && raster.palette.empty()))
    return raster;
  if (!options.background && is_ink(raster)) {
    throw BadImage(
        "this image has its shape in alpha alone, and would be blank without it. Set "
        "data.background to white or black, or flatten the image.");
  }
  if (options.background.value_or(Background::none) == Background::none) return raster;
  return on_background(raster, *options.background);
}

}  // namespace lockstep::data
