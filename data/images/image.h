#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/data/image_options.h>

namespace lockstep::data {

struct Box {
  int x = 0;
  int y = 0;
  int width = 0;
  int height = 0;
};

/// RGB, 8 bits a channel, row after row.
struct Image {
  Image() = default;
  Image(int width, int height) : width(width), height(height), pixels(size_t{3} * width * height) {}

  uint8_t* at(int x, int y) { return &pixels[3 * ((static_cast<size_t>(y) * width) + x)]; }
  const uint8_t* at(int x, int y) const {
    return &pixels[3 * ((static_cast<size_t>(y) * width) + x)];
  }

  int width = 0;
  int height = 0;
  std::vector<uint8_t> pixels;
};

/// Scales the `source` box of an image to width × height, and returns the `window` of the result.
/// Nothing outside the window is computed.
Image resize(const Image& image, Box source, int width, int height, Box window,
             Interpolation interpolation = Interpolation::bicubic);

}  // namespace lockstep::data
