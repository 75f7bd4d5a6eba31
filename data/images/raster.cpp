#include "raster.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace lockstep::data {
namespace {

template <class Stored>
void widen(const uint8_t* bytes, std::vector<float>& values) {
  for (float& value : values) {
    Stored stored;
    std::memcpy(&stored, bytes, sizeof stored);
    value = static_cast<float>(stored);
    bytes += sizeof stored;
  }
}

std::vector<float> stored_values(const Raster& raster, int x, int y, int count) {
  std::vector<float> values(static_cast<size_t>(count) * raster.bands);
  if (raster.depth == Raster::uint8) widen<uint8_t>(raster.at(x, y), values);
  if (raster.depth == Raster::uint16) widen<uint16_t>(raster.at(x, y), values);
  if (raster.depth == Raster::float32) widen<float>(raster.at(x, y), values);
  return values;
}

}  // namespace

void damaged(const std::string& detail) {
  throw BadImage("the image is cut short or damaged (" + detail + ").");
}

void check_size(int64_t width, int64_t height, int64_t bands, int64_t depth) {
  if (width <= 0 || height <= 0 || bands <= 0) damaged("it has no size");
  const std::string size = std::to_string(width) + " by " + std::to_string(height);
  if (width > kMostPixels / height) {
    throw BadImage("the image has " + size + " pixels, and the limit is " +
                   std::to_string(kMostPixels) + ". Scale it down.");
  }
  if (bands > kMostBands || width * height * bands * depth > kMostRasterBytes) {
    throw BadImage("the image has " + std::to_string(bands) + " bands of " + size +
                   ", and the limits are 512 bands and 2 GiB. Cut it into tiles.");
  }
}

Raster::Raster(int64_t width, int64_t height, int64_t bands, Depth depth)
    : width(static_cast<int>(width)),
      height(static_cast<int>(height)),
      bands(static_cast<int>(bands)),
      depth(depth),
      white(depth == float32 ? 1 : (1 << (8 * depth)) - 1) {
  check_size(width, height, bands, depth);
  bytes.resize(width * height * pixel_bytes());
}

Raster::Raster(Image image)
    : width(image.width),
      height(image.height),
      bands(3),
      depth(uint8),
      white(255),
      bytes(std::move(image.pixels)) {}

RowReader::RowReader(const Raster& raster, const PixelOptions& options)
    : raster_(raster),
      channels_(options.channels),
      range_(options.value_range.value_or(ValueRange{0, raster.brightest()})),
      bounded_(options.value_range || raster.depth != Raster::float32) {
  const auto is_plain = [](int channels) { return channels == 1 || channels == 3; };
  if (channels_ == raster.colours() || (channels_ == raster.bands && raster.palette.empty()) ||
      (is_plain(channels_) && is_plain(raster.colours())))
    return;
  throw BadImage("the image has " + std::to_string(raster.colours()) +
                 " bands, and the job takes " + std::to_string(channels_) +
                 ". Set the number of channels, or convert the image.");
}

void RowReader::operator()(int x, int y, int count, float* target) const {
  const std::vector<float> values = stored_values(raster_, x, y, count);
  const auto low = static_cast<float>(range_.low);
  const auto span = static_cast<float>(range_.high - range_.low);
  const bool to_grey = channels_ == 1 && raster_.colours() == 3;
  const bool from_grey = channels_ == 3 && raster_.colours() == 1;
  for (size_t at = 0; at < values.size(); at += raster_.bands) {
    const float* pixel = &values[at];
    std::array<float, 3> colour{};
    if (!raster_.palette.empty()) {
      std::ranges::copy(raster_.palette_colour(*pixel), colour.begin());
      pixel = colour.data();
    }
    for (int channel = 0; channel < channels_; ++channel) {
      const float stored = to_grey ? (0.299F * pixel[0]) + (0.587F * pixel[1]) + (0.114F * pixel[2])
                                   : pixel[from_grey ? 0 : channel];
      // Maps mark missing data with NaN, or with the largest float.
      const float value = std::abs(stored) < 1e38F ? (stored - low) / span : 0;
      *target++ = bounded_ ? std::clamp(value, 0.0F, 1.0F) : value;
    }
  }
}

bool fits_rgb(const Raster& raster) {
  return raster.depth == Raster::uint8 && (raster.colours() == 1 || raster.colours() == 3);
}

Image to_rgb(Raster raster) {
  Image image;
  image.width = raster.width;
  image.height = raster.height;
  if (raster.bands == 3 && raster.white == 255) {
    image.pixels = std::move(raster.bytes);
    return image;
  }
  std::array<std::array<uint8_t, 3>, 256> table{};
  for (size_t value = 0; value < table.size(); ++value) {
    table[value].fill(
        static_cast<uint8_t>(std::lround(static_cast<double>(value) * 255 / raster.white)));
    if (!raster.palette.empty()) table[value] = raster.palette_colour(static_cast<float>(value));
  }
  image.pixels.resize(size_t{3} * image.width * image.height);
  const int step = raster.bands >= 3 ? 1 : 0;
  const uint8_t* pixel = raster.bytes.data();
  for (size_t at = 0; at < image.pixels.size(); at += 3, pixel += raster.bands) {
    for (int channel = 0; channel < 3; ++channel)
      image.pixels[at + channel] = table[pixel[channel * step]][channel];
  }
  return image;
}

ValueRange stored_range(const Raster& raster) {
  if (!raster.palette.empty()) return {0, raster.white};
  constexpr int kMostRows = 64;
  std::vector<float> values;
  for (int y = 0; y < raster.height; y += (raster.height / kMostRows) + 1) {
    const std::vector<float> row = stored_values(raster, 0, y, raster.width);
    for (size_t at = 0; at < row.size(); ++at) {
      // The largest value of a deep integer type marks missing data.
      const bool missing = !(std::abs(row[at]) < 1e38F) || row[at] == raster.missing ||
                           (raster.white > 255 && row[at] == raster.white);
      if (!missing && std::cmp_less(at % raster.bands, raster.colours())) values.push_back(row[at]);
    }
  }
  if (values.empty()) return {0, raster.white};
  const auto nth = [&](size_t place) {
    std::ranges::nth_element(values, values.begin() + place);
    return values[place];
  };
  const ValueRange most{nth(values.size() / 100), nth(values.size() - 1 - (values.size() / 100))};
  return most.low < most.high ? most : ValueRange{nth(0), nth(values.size() - 1)};
}

}  // namespace lockstep::data
