#include "decode.h"

#include <turbojpeg.h>
#include <webp/decode.h>

#include <cstring>
#include <memory>
#include <string>

#include <lockstep/data/images/png.h>

namespace lockstep::data {
namespace {

using Choose = std::function<Box(int, int)>;
using namespace std::string_view_literals;

bool is_png(std::string_view bytes) { return bytes.starts_with("\x89PNG\r\n\x1A\n"); }
bool is_webp(std::string_view bytes) {
  return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
}

// "BM" alone could start a text. The size of the second header follows at byte 14.
bool is_bmp(std::string_view bytes) {
  return bytes.size() >= 18 && bytes.starts_with("BM") && bytes.substr(15, 3) == "\0\0\0"sv;
}

const uint8_t* data_of(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

Decoded whole(Image image, int orientation, const Choose& choose) {
  Decoded decoded{upright(std::move(image), orientation), {}};
  decoded.box = choose(decoded.image.width, decoded.image.height);
  return decoded;
}

int jpeg_orientation(std::string_view bytes) {
  std::string_view exif;
  std::string_view xmp;
  const uint8_t* const data = data_of(bytes);
  for (size_t at = 2; at + 4 < bytes.size() && data[at] == 0xFF && data[at + 1] != 0xDA;) {
    const size_t length = (data[at + 2] * 256) + data[at + 3];
    const std::string_view segment = bytes.substr(at + 4, length);
    if (data[at + 1] == 0xE1 && exif.empty() && segment.starts_with("Exif\0"sv)) exif = segment;
    if (data[at + 1] == 0xE1 && segment.starts_with("http://ns.adobe.com/xap/1.0/")) xmp = segment;
    at += 2 + length;
  }
  return orientation_in(exif, xmp);
}

class Jpeg {
 public:
  // Neither marker can occur inside a scan's data.
  explicit Jpeg(std::string_view bytes)
      : bytes_(bytes),
        has_end_(bytes.ends_with("\xFF\xD9") ||
                 bytes.find("\xFF\xD9", bytes.rfind("\xFF\xDA")) != std::string_view::npos) {
    // A file of thousands of scans would take minutes.
    tj3Set(handle_.get(), TJPARAM_SCANLIMIT, 500);
    check(tj3DecompressHeader(handle_.get(), data_of(bytes), bytes.size()));
    check_size(get(TJPARAM_JPEGWIDTH), get(TJPARAM_JPEGHEIGHT));
  }

  Box upright_size() const {
    Box box{0, 0, get(TJPARAM_JPEGWIDTH), get(TJPARAM_JPEGHEIGHT)};
    if (jpeg_orientation(bytes_) >= 5) std::swap(box.width, box.height);
    return box;
  }

  Decoded decode(const Choose& choose) const {
    const int width = get(TJPARAM_JPEGWIDTH);
    const int height = get(TJPARAM_JPEGHEIGHT);
    const int orientation = jpeg_orientation(bytes_);
    if (get(TJPARAM_COLORSPACE) == TJCS_CMYK || get(TJPARAM_COLORSPACE) == TJCS_YCCK) {
      return whole(from_cmyk(width, height), orientation, choose);
    }
    const int subsampling = get(TJPARAM_SUBSAMP);
    if (!has_end_ || orientation != 1 || subsampling == TJSAMP_UNKNOWN) {
      return whole(rgb(width, height), orientation, choose);
    }
    // A region starts on a block. The margin gives its edges the neighbours that upsampling reads.
    const Box box = choose(width, height);
    const int left = std::max(box.x - 2, 0) / tjMCUWidth[subsampling] * tjMCUWidth[subsampling];
    const int right = std::min(box.x + box.width + 16, width);
    if (tj3SetCroppingRegion(handle_.get(), {left, box.y, right - left, box.height}) != 0) {
      return {rgb(width, height), box};
    }
    return {rgb(right - left, box.height), {box.x - left, 0, box.width, box.height}};
  }

 private:
  int get(int parameter) const { return tj3Get(handle_.get(), parameter); }

  // Real files draw harmless warnings. But a file that is cut short gets only a warning too.
  void check(int status) const {
    if (status == 0 || (has_end_ && tj3GetErrorCode(handle_.get()) == TJERR_WARNING)) return;
    damaged(tj3GetErrorStr(handle_.get()));
  }

  Image rgb(int width, int height) const {
    Image image(width, height);
    check(
        tj3Decompress8(handle_.get(), data_of(bytes_), bytes_.size(), image.at(0, 0), 0, TJPF_RGB));
    return image;
  }

  // Like Pillow, this takes the inks to be inverted, as Adobe writes them, and reads no profile.
  Image from_cmyk(int width, int height) const {
    Image image(width, height);
    std::vector<uint8_t> inks(image.pixels.size() / 3 * 4);
    check(tj3Decompress8(handle_.get(), data_of(bytes_), bytes_.size(), inks.data(), 0, TJPF_CMYK));
    for (size_t at = 0; at < image.pixels.size(); ++at) {
      const uint8_t* const pixel = &inks[at / 3 * 4];
      image.pixels[at] = static_cast<uint8_t>(((pixel[at % 3] * pixel[3]) + 127) / 255);
    }
    return image;
  }

  std::string_view bytes_;
  bool has_end_;
  std::unique_ptr<void, decltype(&tj3Destroy)> handle_{tj3Init(TJINIT_DECOMPRESS), tj3Destroy};
};

Raster decode_webp(std::string_view bytes) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(data_of(bytes), bytes.size(), &features) != VP8_STATUS_OK)
    damaged("WebP header");
  if (features.has_animation != 0) throw BadImage("this WebP is animated. Save one frame of it.");
  const bool has_alpha = features.has_alpha != 0;
  Raster raster(features.width, features.height, has_alpha ? 4 : 3, Raster::uint8);
  raster.has_alpha = has_alpha;
  constexpr int kLossless = 2;
  raster.is_lossy = features.format != kLossless;
  const auto decode = has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (decode(data_of(bytes), bytes.size(), raster.at(0, 0), raster.bytes.size(),
             raster.bands * raster.width) == nullptr) {
    damaged("WebP data");
  }
  std::string_view exif;
  std::string_view xmp;
  for (size_t at = 12; at + 8 <= bytes.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &bytes[at + 4], sizeof length);
    if (bytes.substr(at, 4) == "EXIF") exif = bytes.substr(at + 8, length);
    if (bytes.substr(at, 4) == "XMP ") xmp = bytes.substr(at + 8, length);
    at += size_t{8} + length + (length % 2);
  }
  return upright(std::move(raster), orientation_in(exif, xmp));
}

}  // namespace

bool is_jpeg(std::string_view start) { return start.starts_with("\xFF\xD8\xFF"); }

// In either byte order, and with "+" for BigTIFF.
bool is_tiff(std::string_view start) {
  const std::string_view magic = start.substr(0, 4);
  return magic == "II*\0"sv || magic == "MM\0*"sv || magic == "II+\0"sv || magic == "MM\0+"sv;
}

bool looks_like_image(std::string_view start) {
  return is_jpeg(start) || is_png(start) || is_webp(start) || is_tiff(start) || is_bmp(start);
}

Decoded decode_jpeg(std::string_view bytes, const Choose& choose) {
  return Jpeg(bytes).decode(choose);
}

Box upright_size(std::string_view bytes) {
  if (is_jpeg(bytes)) return Jpeg(bytes).upright_size();
  if (is_png(bytes)) return png_size(bytes);
  const Raster raster = decode_raster(bytes);
  return {0, 0, raster.width, raster.height};
}

Raster decode_raster(std::string_view bytes) {
  if (is_jpeg(bytes)) {
    Raster raster(
        decode_jpeg(bytes, [](int width, int height) { return Box{0, 0, width, height}; }).image);
    raster.is_lossy = true;
    raster.orientation = jpeg_orientation(bytes);
    return raster;
  }
  if (is_png(bytes)) return decode_png(bytes);
  if (is_webp(bytes)) return decode_webp(bytes);
  if (is_tiff(bytes)) return decode_tiff(bytes);
  if (is_bmp(bytes)) return decode_bmp(bytes);
  throw BadImage(bytes.empty() ? "the file is empty."
                               : "this is not a JPEG, PNG, WebP, TIFF or BMP image.");
}

}  // namespace lockstep::data
