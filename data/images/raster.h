#pragma once

#include <array>
#include <cstring>
#include <stdexcept>
#include <string>

#include <lockstep/data/image_options.h>
#include <lockstep/data/images/image.h>

namespace lockstep::data {

inline constexpr int64_t kMostPixels = int64_t{1} << 27;
inline constexpr int64_t kMostRasterBytes = int64_t{1} << 31;
inline constexpr int kMostBands = 512;

struct BadImage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void damaged(const std::string& detail);
/// Throws BadImage for a size beyond the limits.
void check_size(int64_t width, int64_t height, int64_t bands = 1, int64_t depth = 1);

/// A picture with the values that its file stores, pixel after pixel.
struct Raster {
  /// Each is its own number of bytes.
  enum Depth : uint8_t { uint8 = 1, uint16 = 2, float32 = 4 };

  Raster(int64_t width, int64_t height, int64_t bands, Depth depth);
  explicit Raster(Image image);

  size_t pixel_bytes() const { return static_cast<size_t>(bands) * depth; }
  uint8_t* at(int64_t x, int64_t y) { return &bytes[((y * width) + x) * pixel_bytes()]; }
  const uint8_t* at(int64_t x, int64_t y) const {
    return &bytes[((y * width) + x) * pixel_bytes()];
  }
  /// Its bands without alpha, and with a palette's three.
  int colours() const { return palette.empty() ? bands - (has_alpha ? 1 : 0) : 3; }
  /// What white is, also after a palette.
  double brightest() const { return palette.empty() ? white : 255; }
  /// A place beyond the palette is black.
  std::array<uint8_t, 3> palette_colour(float place) const {
    const auto index = static_cast<size_t>(place);
    return index < palette.size() ? palette[index] : std::array<uint8_t, 3>{};
  }

  /// One band of a pixel from `at`.
  float get(const uint8_t* pixel, int band) const {
    const auto read = [&](auto stored) {
      std::memcpy(&stored, pixel + (band * sizeof stored), sizeof stored);
      return static_cast<float>(stored);
    };
    if (depth == uint8) return pixel[band];
    return depth == uint16 ? read(uint16_t{}) : read(float{});
  }
  void set(uint8_t* pixel, int band, float value) const {
    const auto put = [&](auto stored) {
      std::memcpy(pixel + (band * sizeof stored), &stored, sizeof stored);
    };
    if (depth == uint8) put(static_cast<uint8_t>(value));
    if (depth == uint16) put(static_cast<uint16_t>(value));
    if (depth == float32) put(value);
  }

  int width;
  int height;
  int bands;
  Depth depth;
  /// The largest value of an integer type, or else 1.
  double white;
  /// The file stores `white` less each of these values.
  bool is_inverted = false;
  /// The last band.
  bool has_alpha = false;
  /// Its compression only comes near the values that it was given.
  bool is_lossy = false;
  /// The file has a scale or an offset for its values, which has not been applied.
  bool is_scaled = false;
  /// The value that marks missing data.
  std::optional<float> missing;
  /// The file's EXIF orientation, which has been undone.
  int orientation = 1;
  /// If there is one, the first band holds places in it.
  std::vector<std::array<uint8_t, 3>> palette;
  std::vector<uint8_t> bytes;
};

/// Blanks the missing data, and puts what is transparent on the background. Throws BadImage if the
/// options would misread the picture.
Raster as_picture(Raster raster, const PixelOptions& options);

/// Gives a raster's pixels as floats, with the channels and the range of the options.
class RowReader {
 public:
  /// Throws BadImage if the raster's bands do not make those channels.
  RowReader(const Raster& raster, const PixelOptions& options);

  void operator()(int x, int y, int count, float* target) const;

  int channels() const { return channels_; }
  /// Whether all values lie from 0 to 1.
  bool bounded() const { return bounded_; }

 private:
  const Raster& raster_;
  int channels_;
  ValueRange range_;
  bool bounded_;
};

/// Whether the raster is grey or RGB of 8 bits at most, and so loses nothing in `to_rgb`.
bool fits_rgb(const Raster& raster);
Image to_rgb(Raster raster);

/// The 1st and the 99th percentile of some rows, without alpha and missing data. Where those
/// are equal, as in a sparse image, it is the least and the largest value.
ValueRange stored_range(const Raster& raster);

/// `resize` for any raster. It writes window.height × window.width × channels floats.
void resize(const RowReader& read_row, Box source, int width, int height, Box window, float* target,
            Interpolation interpolation = Interpolation::bicubic);

}  // namespace lockstep::data
