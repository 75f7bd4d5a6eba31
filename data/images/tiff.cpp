#include <tiffio.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <memory>

#include <lockstep/data/images/decode.h>
#include <lockstep/data/images/tiff_tags.h>

namespace lockstep::data {
namespace {

// libtiff's handle on a file in memory.
class TiffFile {
 public:
  explicit TiffFile(std::string_view bytes) : bytes_(bytes) {
    const std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kMostRasterBytes / 2);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep_error, this);
    // Every GeoTIFF draws warnings, for its unknown tags.
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    tiff_.reset(TIFFClientOpenExt(
        "TIFF", "rm", this, read, [](thandle_t, void*, tmsize_t) { return tmsize_t{0}; }, seek,
        [](thandle_t) { return 0; },
        [](thandle_t file) -> toff_t { return self(file).bytes_.size(); }, nullptr, nullptr,
        options.get()));
    check(tiff_ != nullptr);
  }
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  TIFF* get() const { return tiff_.get(); }

  void check(bool succeeded) const {
    if (!succeeded) damaged(error_.empty() ? "TIFF data" : error_);
  }

  template <class Value>
  Value tag(uint32_t number, Value absent = {}) const {
    TIFFGetField(get(), number, &absent);
    return absent;
  }

  /// Passes over overviews, thumbnails and transparency masks, and returns false after the last
  /// page. Not every writer marks an overview, but it has half the size at most.
  bool next_page() const {
    const auto is_small = [&](uint32_t side, uint32_t of_picture) {
      return tag<uint32_t>(side) < of_picture && tag<uint32_t>(side) <= (of_picture + 1) / 2;
    };
    const auto width = tag<uint32_t>(TIFFTAG_IMAGEWIDTH);
    const auto height = tag<uint32_t>(TIFFTAG_IMAGELENGTH);
    while (TIFFLastDirectory(get()) == 0) {
      check(TIFFReadDirectory(get()) != 0);
      if ((tag<uint32_t>(TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0 &&
          !(is_small(TIFFTAG_IMAGEWIDTH, width) && is_small(TIFFTAG_IMAGELENGTH, height)))
        return true;
    }
    return false;
  }

 private:
  static TiffFile& self(void* file) { return *static_cast<TiffFile*>(file); }

  static int keep_error(TIFF* /*tiff*/, void* file, const char* /*module*/, const char* format,
                        va_list arguments) {
    std::array<char, 200> text{};
    std::vsnprintf(text.data(), text.size(), format, arguments);
    self(file).error_ = text.data();
    return 1;
  }

  static tmsize_t read(thandle_t handle, void* target, tmsize_t count) {
    TiffFile& file = self(handle);
    if (file.position_ >= file.bytes_.size()) return 0;
    const size_t copied = file.bytes_.copy(static_cast<char*>(target), count, file.position_);
    file.position_ += copied;
    return static_cast<tmsize_t>(copied);
  }

  static toff_t seek(thandle_t handle, toff_t offset, int whence) {
    TiffFile& file = self(handle);
    if (whence == SEEK_CUR) offset += file.position_;
    if (whence == SEEK_END) offset += file.bytes_.size();
    return file.position_ = offset;
  }

  std::string_view bytes_;
  uint64_t position_ = 0;
  std::string error_;
  std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff_{nullptr, TIFFClose};
};

struct Page {
  explicit Page(const TiffFile& file)
      : width(file.tag<uint32_t>(TIFFTAG_IMAGEWIDTH)),
        height(file.tag<uint32_t>(TIFFTAG_IMAGELENGTH)),
        bands(file.tag<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1)),
        bits(file.tag<uint16_t>(TIFFTAG_BITSPERSAMPLE, 1)),
        format(file.tag<uint16_t>(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT)),
        photometric(file.tag<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK)) {}

  bool operator==(const Page&) const = default;

  int64_t width;
  int64_t height;
  int bands;
  int bits;
  int format;
  int photometric;
};

using ReadSample = float (*)(const uint8_t* row, int64_t index, int bits);

template <class Stored>
float whole_sample(const uint8_t* row, int64_t index, int /*bits*/) {
  Stored value;
  std::memcpy(&value, row + (index * sizeof value), sizeof value);
  return static_cast<float>(value);
}

// From the high bits down, as 1-bit and 12-bit pixels are stored.
float packed_sample(const uint8_t* row, int64_t index, int bits) {
  uint32_t value = 0;
  for (int64_t bit = index * bits; bit < (index + 1) * bits; ++bit)
    value = (value << 1) | ((row[bit / 8] >> (7 - (bit % 8))) & 1);
  return static_cast<float>(value);
}

float half_sample(const uint8_t* row, int64_t index, int bits) {
  const auto half = static_cast<int>(whole_sample<uint16_t>(row, index, bits));
  const int exponent = (half >> 10) & 31;
  if (exponent == 31) return NAN;
  const auto mantissa = static_cast<float>((half & 1023) + (exponent > 0 ? 1024 : 0));
  return std::ldexp(half >> 15 != 0 ? -mantissa : mantissa, std::max(exponent, 1) - 25);
}

ReadSample sample_reader(const Page& page) {
  if (page.format == SAMPLEFORMAT_UINT) {
    if (page.bits == 8) return whole_sample<uint8_t>;
    if (page.bits == 16) return whole_sample<uint16_t>;
    if (page.bits == 32) return whole_sample<uint32_t>;
    if (page.bits > 0 && page.bits < 16) return packed_sample;
  } else if (page.format == SAMPLEFORMAT_INT) {
    if (page.bits == 8) return whole_sample<int8_t>;
    if (page.bits == 16) return whole_sample<int16_t>;
    if (page.bits == 32) return whole_sample<int32_t>;
    if (page.bits == 64) return whole_sample<int64_t>;
  } else if (page.format == SAMPLEFORMAT_IEEEFP) {
    if (page.bits == 16) return half_sample;
    if (page.bits == 32) return whole_sample<float>;
    if (page.bits == 64) return whole_sample<double>;
  }
  throw BadImage("this TIFF has samples of " + std::to_string(page.bits) +
                 " bits in a format that is not read. Save it with 8 or 16 bits, or as floats.");
}

// A strip is a tile that is as wide as the picture.
void read_page(const TiffFile& file, const Page& page, int first_band, Raster& raster) {
  TIFF* const tiff = file.get();
  const auto compression = file.tag<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE);
  if (TIFFIsCODECConfigured(compression) == 0)
    throw BadImage("this TIFF's compression is not read. Save it with LZW or Deflate.");
  if (compression == COMPRESSION_JPEG) TIFFSetField(tiff, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB);
  const bool tiled = TIFFIsTiled(tiff) != 0;
  const int64_t across = tiled ? file.tag<uint32_t>(TIFFTAG_TILEWIDTH) : page.width;
  const int64_t down =
      tiled ? file.tag<uint32_t>(TIFFTAG_TILELENGTH)
            : std::min<int64_t>(file.tag(TIFFTAG_ROWSPERSTRIP, UINT32_MAX), page.height);
  const int planes =
      file.tag<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? page.bands : 1;
  const int bands = page.bands / planes;
  check_size(across, down, bands, (page.bits + 7) / 8);
  const int64_t stride = ((across * bands * page.bits) + 7) / 8;
  std::vector<uint8_t> tile(stride * down);
  const ReadSample read_sample = sample_reader(page);
  const bool inverted = raster.is_inverted =
      page.photometric == PHOTOMETRIC_MINISWHITE && raster.depth != Raster::float32;

  uint32_t number = 0;
  for (int plane = 0; plane < planes; ++plane) {
    for (int64_t top = 0; top < page.height; top += down) {
      for (int64_t left = 0; left < page.width; left += across) {
        const int64_t rows = std::min(down, page.height - top);
        const auto read = tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
        file.check(read(tiff, number++, tile.data(), std::ssize(tile)) >= rows * stride);
        for (int64_t y = 0; y < rows; ++y) {
          for (int64_t x = 0; x < std::min(across, page.width - left); ++x) {
            uint8_t* const pixel = raster.at(left + x, top + y);
            for (int band = 0; band < bands; ++band) {
              const float value = read_sample(&tile[y * stride], (x * bands) + band, page.bits);
              raster.set(pixel, first_band + plane + band,
                         inverted ? static_cast<float>(raster.white) - value : value);
            }
          }
        }
      }
    }
  }
}

// CMYK, Lab and the like are left to libtiff, which gives them as 8-bit RGBA.
Raster read_as_rgb(const TiffFile& file, const Page& page, int orientation) {
  Raster raster(page.width, page.height, 4, Raster::uint8);
  raster.has_alpha = true;
  file.check(TIFFReadRGBAImageOriented(file.get(), page.width, page.height,
                                       reinterpret_cast<uint32_t*>(raster.bytes.data()),
                                       orientation, 1) != 0);
  return raster;
}

void read_colours(const TiffFile& file, const Page& page, Raster& raster) {
  uint16_t extras = 0;
  const uint16_t* kinds = nullptr;
  TIFFGetField(file.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds);
  raster.has_alpha =
      extras == 1 && kinds[0] != EXTRASAMPLE_UNSPECIFIED && (page.bands == 2 || page.bands == 4);
  if (page.photometric != PHOTOMETRIC_PALETTE) return;
  const uint16_t* red = nullptr;
  const uint16_t* green = nullptr;
  const uint16_t* blue = nullptr;
  file.check(raster.depth != Raster::float32 && page.bands <= 2 &&
             TIFFGetField(file.get(), TIFFTAG_COLORMAP, &red, &green, &blue) != 0);
  for (int place = 0; place < 1 << page.bits; ++place) {
    raster.palette.push_back({static_cast<uint8_t>(red[place] >> 8),
                              static_cast<uint8_t>(green[place] >> 8),
                              static_cast<uint8_t>(blue[place] >> 8)});
  }
}

// Microscopes and tifffile store each band as a page.
int count_pages(std::string_view bytes, const Page& first) {
  const TiffFile file(bytes);
  // ImageJ lists only the first page of a large stack.
  const std::string_view description = text_tag(file.get(), TIFFTAG_IMAGEDESCRIPTION);
  const std::string_view key = "\nimages=";
  int claimed = 1;
  if (const size_t at = description.find(key);
      description.starts_with("ImageJ=") && at != std::string_view::npos)
    std::from_chars(description.data() + at + key.size(), description.data() + description.size(),
                    claimed);
  int pages = 1;
  bool are_bands = true;
  for (; are_bands && pages <= kMostBands && file.next_page(); ++pages)
    are_bands = first.bands == 1 && first.photometric < PHOTOMETRIC_RGB && Page(file) == first;
  if (are_bands && (claimed <= pages || pages > kMostBands)) return pages;
  throw BadImage(
      "this TIFF has several pages, and they are not grey bands of one size. Save each page as a "
      "file.");
}

Raster read_as_stored(const TiffFile& file, const Page& page, int pages) {
  Raster::Depth depth = page.bits <= 8 ? Raster::uint8 : Raster::uint16;
  if (page.format != SAMPLEFORMAT_UINT || page.bits > 16) depth = Raster::float32;
  Raster raster(page.width, page.height, page.bands * pages, depth);
  if (page.format != SAMPLEFORMAT_IEEEFP)
    raster.white = std::exp2(page.bits - (page.format == SAMPLEFORMAT_INT ? 1 : 0)) - 1;
  read_colours(file, page, raster);
  read_gdal_tags(file.get(), raster);
  for (int index = 0; index < pages; ++index) {
    file.check(index == 0 || file.next_page());
    read_page(file, page, index, raster);
  }
  if (raster.missing && raster.is_inverted)
    raster.missing = static_cast<float>(raster.white) - *raster.missing;
  return raster;
}

}  // namespace

Raster decode_tiff(std::string_view bytes) {
  constexpr std::array kLossy{COMPRESSION_OJPEG, COMPRESSION_JPEG, COMPRESSION_WEBP};
  const TiffFile file(bytes);
  refuse_unknown_tags(file.get());
  const Page page(file);
  const int pages = count_pages(bytes, page);
  const auto own = file.tag<uint16_t>(TIFFTAG_ORIENTATION);
  const int orientation = own == 0 ? orientation_in({}, text_tag(file.get(), TIFFTAG_XMLPACKET))
                                   : std::min<int>(own, 8);
  const auto compression = file.tag<uint16_t>(TIFFTAG_COMPRESSION);
  const bool is_plain = page.photometric <= PHOTOMETRIC_PALETTE ||
                        (compression == COMPRESSION_JPEG && page.photometric == PHOTOMETRIC_YCBCR);
  Raster raster = is_plain ? read_as_stored(file, page, pages)
                           : read_as_rgb(file, page, std::clamp<int>(own, 1, 8));
  raster.is_lossy = std::ranges::count(kLossy, compression) > 0;
  return upright(std::move(raster), orientation);
}

}  // namespace lockstep::data
