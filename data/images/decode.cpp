#include "decode.h"

#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <cstring>
#include <memory>
#include <string>

namespace lockstep::data {
namespace {

using Choose = std::function<Box(int, int)>;
using namespace std::string_view_literals;

bool is_jpeg(std::string_view bytes) { return bytes.starts_with("\xFF\xD8\xFF"); }
bool is_png(std::string_view bytes) { return bytes.starts_with("\x89PNG\r\n\x1A\n"); }
bool is_webp(std::string_view bytes) {
  return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
}

const uint8_t* data_of(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

[[noreturn]] void damaged(const std::string& detail) {
  throw BadImage("the image is cut short or damaged (" + detail + ").");
}

void check_size(int64_t width, int64_t height) {
  if (width <= 0 || height <= 0) damaged("it has no size");
  if (width * height <= kMostPixels) return;
  throw BadImage("the image has " + std::to_string(width) + " by " + std::to_string(height) +
                 " pixels, and the limit is " + std::to_string(kMostPixels) + ". Scale it down.");
}

Decoded whole(Image image, std::string_view exif, const Choose& choose) {
  Decoded decoded{upright(std::move(image), exif_orientation(exif)), {}};
  decoded.box = choose(decoded.image.width, decoded.image.height);
  return decoded;
}

std::string_view jpeg_exif(std::string_view bytes) {
  const uint8_t* const data = data_of(bytes);
  for (size_t at = 2; at + 4 < bytes.size() && data[at] == 0xFF && data[at + 1] != 0xDA;) {
    const size_t length = (data[at + 2] * 256) + data[at + 3];
    const std::string_view segment = bytes.substr(at + 4, length);
    if (data[at + 1] == 0xE1 && segment.starts_with("Exif\0"sv)) return segment;
    at += 2 + length;
  }
  return {};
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

  Decoded decode(const Choose& choose) const {
    const int width = get(TJPARAM_JPEGWIDTH);
    const int height = get(TJPARAM_JPEGHEIGHT);
    const std::string_view exif = jpeg_exif(bytes_);
    if (get(TJPARAM_COLORSPACE) == TJCS_CMYK || get(TJPARAM_COLORSPACE) == TJCS_YCCK) {
      return whole(from_cmyk(width, height), exif, choose);
    }
    const int subsampling = get(TJPARAM_SUBSAMP);
    if (!has_end_ || exif_orientation(exif) != 1 || subsampling == TJSAMP_UNKNOWN) {
      return whole(rgb(width, height), exif, choose);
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

Decoded decode_png(std::string_view bytes, const Choose& choose) {
  // libpng wants an error handler that does not return, and throwing is one.
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* text) { damaged(text); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  const std::shared_ptr<void> end(nullptr,
                                  [&](void*) { png_destroy_read_struct(&png, &info, nullptr); });
  png_set_read_fn(png, &bytes, [](png_structp self, png_bytep target, size_t count) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(self));
    if (count > rest.size()) damaged("the file ends early");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(target), count));
  });
  png_read_info(png, info);
  check_size(png_get_image_width(png, info), png_get_image_height(png, info));
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  Image image(static_cast<int>(png_get_image_width(png, info)),
              static_cast<int>(png_get_image_height(png, info)));
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < image.height; ++y) png_read_row(png, image.at(0, y), nullptr);
  }
  png_bytep exif = nullptr;
  png_uint_32 exif_size = 0;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  return whole(std::move(image), {reinterpret_cast<const char*>(exif), exif_size}, choose);
}

Decoded decode_webp(std::string_view bytes, const Choose& choose) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(data_of(bytes), bytes.size(), &features) != VP8_STATUS_OK)
    damaged("WebP header");
  if (features.has_animation != 0) throw BadImage("this WebP is animated. Save one frame of it.");
  check_size(features.width, features.height);
  Image image(features.width, features.height);
  if (WebPDecodeRGBInto(data_of(bytes), bytes.size(), image.at(0, 0), image.pixels.size(),
                        3 * image.width) == nullptr) {
    damaged("WebP data");
  }
  std::string_view exif;
  for (size_t at = 12; at + 8 <= bytes.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &bytes[at + 4], sizeof length);
    if (bytes.substr(at, 4) == "EXIF") exif = bytes.substr(at + 8, length);
    at += size_t{8} + length + (length % 2);
  }
  return whole(std::move(image), exif, choose);
}

}  // namespace

bool looks_like_image(std::string_view start) {
  return is_jpeg(start) || is_png(start) || is_webp(start);
}

Decoded decode(std::string_view bytes, const Choose& choose) {
  if (is_jpeg(bytes)) return Jpeg(bytes).decode(choose);
  if (is_png(bytes)) return decode_png(bytes, choose);
  if (is_webp(bytes)) return decode_webp(bytes, choose);
  throw BadImage(bytes.empty() ? "the file is empty." : "this is not a JPEG, PNG or WebP image.");
}

}  // namespace lockstep::data
