// A BMP is two headers, perhaps bit masks or a palette, and rows that are padded to 4 bytes. The
// rows go from the bottom up, unless the height is negative.
#include <bit>
#include <cstring>

#include <lockstep/data/images/decode.h>

namespace lockstep::data {
namespace {

class Bmp {
 public:
  explicit Bmp(std::string_view bytes) : bytes_(bytes) {}

  Raster decode() const {
    const bool runs = compression_ == kRle8 || compression_ == kRle4;
    const bool known_depth = std::has_single_bit(bits_) ? bits_ <= 32 : bits_ == 24;
    if (compression_ > kBitFields || !known_depth ||
        (runs && bits_ != (compression_ == kRle8 ? 8 : 4)))
      throw BadImage("this kind of BMP is not read. Save it as PNG.");
    check_size(width_, std::abs(height_));
    if (!runs && stride() * std::abs(height_) > std::ssize(bytes_)) damaged("the file ends early");
    const int colours = bits_ <= 8 ? 1 : 3;
    Raster raster(width_, std::abs(height_), colours + (alpha_mask_ != 0 ? 1 : 0), Raster::uint8);
    raster.has_alpha = alpha_mask_ != 0;
    if (bits_ <= 8) read_palette(raster);
    runs ? read_runs(raster) : read_rows(raster);
    constexpr int kUpsideDown = 4;
    raster = upright(std::move(raster), height_ > 0 ? kUpsideDown : 1);
    raster.orientation = 1;  // The order of the rows is no tag.
    return raster;
  }

 private:
  static constexpr uint32_t kRle8 = 1;
  static constexpr uint32_t kRle4 = 2;
  static constexpr uint32_t kBitFields = 3;

  uint32_t number(size_t offset, size_t size) const {
    if (offset + size > bytes_.size()) damaged("the file ends early");
    uint32_t value = 0;
    std::memcpy(&value, &bytes_[offset], size);
    return value;
  }

  int64_t stride() const { return ((width_ * bits_) + 31) / 32 * 4; }

  // Of pixels that are packed from the high bits down.
  uint8_t packed(size_t start, int64_t index) const {
    const int64_t bit = index * bits_;
    return (number(start + (bit / 8), 1) >> (8 - bits_ - (bit % 8))) & ((1U << bits_) - 1);
  }

  void read_palette(Raster& raster) const {
    const uint32_t used = is_os2_ ? 0 : number(46, 4);
    for (uint32_t place = 0; place < (1U << bits_) && (used == 0 || place < used); ++place) {
      const uint32_t colour = number(size_t{14} + header_size_ + (place * (is_os2_ ? 3 : 4)), 3);
      raster.palette.push_back({static_cast<uint8_t>(colour >> 16),
                                static_cast<uint8_t>(colour >> 8), static_cast<uint8_t>(colour)});
    }
  }

  void read_rows(Raster& raster) const {
    std::array<uint32_t, 4> masks{0xFF0000, 0xFF00, 0xFF};
    if (bits_ == 16) masks = {0x7C00, 0x3E0, 0x1F};
    if (compression_ == kBitFields)
      masks = {number(54, 4), number(58, 4), number(62, 4), alpha_mask_};
    if (masks[0] == 0 || masks[1] == 0 || masks[2] == 0) damaged("a colour has no bits");
    for (int y = 0; y < raster.height; ++y) {
      const size_t row = pixels_ + (y * stride());
      for (int64_t x = 0; x < width_; ++x) {
        uint8_t* const pixel = raster.at(x, y);
        if (bits_ <= 8) {
          *pixel = packed(row, x);
          continue;
        }
        const uint64_t value = number(row + (x * bits_ / 8), bits_ / 8);
        for (int channel = 0; channel < raster.bands; ++channel)
          pixel[channel] = static_cast<uint8_t>((value & masks[channel]) * 255 / masks[channel]);
      }
    }
  }

  // Pairs of a count and a value. After a count of 0 comes the end of the row (0) or of the picture
  // (1), a jump (2), or the number of pixels that follow as they are.
  void read_runs(Raster& raster) const {
    int64_t x = 0;
    int64_t y = 0;
    const auto put = [&](uint8_t value) {
      if (x < width_) *raster.at(x, y) = value;
      ++x;
    };
    for (size_t at = pixels_; y < raster.height; at += 2) {
      const uint32_t count = number(at, 1);
      const uint32_t code = number(at + 1, 1);
      if (count > 0) {
        for (uint32_t index = 0; index < count; ++index) put(packed(at + 1, index % (8 / bits_)));
      } else if (code == 0) {
        x = 0;
        ++y;
      } else if (code == 1) {
        return;
      } else if (code == 2) {
        at += 2;
        x += number(at, 1);
        y += number(at + 1, 1);
      } else {
        for (uint32_t index = 0; index < code; ++index) put(packed(at + 2, index));
        at += ((code * bits_) + 15) / 16 * 2;
      }
    }
  }

  std::string_view bytes_;
  size_t pixels_ = number(10, 4);
  uint32_t header_size_ = number(14, 4);
  bool is_os2_ = header_size_ == 12;
  int64_t width_ = static_cast<int32_t>(number(18, is_os2_ ? 2 : 4));
  int64_t height_ = static_cast<int32_t>(is_os2_ ? number(20, 2) : number(22, 4));
  uint32_t bits_ = number(is_os2_ ? 24 : 28, 2);
  uint32_t compression_ = is_os2_ ? 0 : number(30, 4);
  uint32_t alpha_mask_ = compression_ == kBitFields && bits_ > 8 && header_size_ >= 56
                             ? number(66, 4)
                             : 0;
};

}  // namespace

Raster decode_bmp(std::string_view bytes) { return Bmp(bytes).decode(); }

}  // namespace lockstep::data
