#include <png.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <span>

#include <lockstep/data/images/decode.h>
#include <lockstep/data/images/png.h>

namespace lockstep::data {

namespace {

// A file whose header has been read.
struct PngReader {
  explicit PngReader(std::string_view bytes) : rest(bytes) {
    png_set_read_fn(png, &rest, [](png_structp self, png_bytep target, size_t count) {
      auto& left = *static_cast<std::string_view*>(png_get_io_ptr(self));
      if (count > left.size()) damaged("the file ends early");
      left.remove_prefix(left.copy(reinterpret_cast<char*>(target), count));
    });
    png_read_info(png, info);
  }

  mutable std::string_view rest;
  // libpng wants an error handler that does not return, and throwing is one.
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* text) { damaged(text); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  std::shared_ptr<void> end{nullptr,
                            [this](void*) { png_destroy_read_struct(&png, &info, nullptr); }};
};

// These are read, or else say nothing of the pixels' values. Like Pillow, lockstep applies no
// colour profile. An animation of one frame is a picture.
constexpr std::array kKnownChunks{"IHDR", "PLTE", "IDAT", "tRNS", "eXIf", "tEXt", "zTXt",
                                  "iTXt", "gAMA", "cHRM", "sRGB", "iCCP", "cICP", "mDCV",
                                  "cLLI", "sBIT", "bKGD", "hIST", "pHYs", "sPLT", "tIME",
                                  "oFFs", "sCAL", "dSIG", "gIFg", "gIFx", "acTL", "fcTL"};

// A name that starts with two small letters is one program's own note, which by the standard any
// other may ignore.
void refuse_if_unknown(std::string_view name, std::string_view contents) {
  using namespace std::string_view_literals;
  if (name == "fdAT" || (name == "acTL" && !contents.starts_with("\0\0\0\1"sv)))
    throw BadImage("this PNG is animated. Save one frame of it.");
  if (!std::ranges::all_of(name, [](uint8_t letter) { return std::isalpha(letter) != 0; }))
    damaged("a chunk has no name");
  if (std::ranges::count(kKnownChunks, name) > 0 || (name[0] >= 'a' && name[1] >= 'a')) return;
  throw BadImage("this PNG has the chunk " + std::string(name) +
                 ", which is not read and may change what its values mean. Export it as a plain "
                 "PNG or TIFF.");
}

// ImageMagick stores EXIF as text: a name and a length on their own lines, and then hexadecimal.
std::string from_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string digits(text);
  std::erase(digits, '\n');
  std::string bytes;
  for (size_t at = 0; at + 2 <= digits.size(); at += 2) {
    uint8_t byte = 0;
    std::from_chars(&digits[at], &digits[at] + 2, byte, 16);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// Checks every chunk's name, and returns the orientation. Metadata may follow the pixels, where
// libpng reaches it only by decoding them. So it gets a file that has just the texts before them.
int read_chunks(std::string_view bytes) {
  constexpr size_t kSignature = 8;
  constexpr size_t kFrame = 12;
  std::string exif;
  std::string header(bytes.substr(0, kSignature));
  bool has_texts = false;
  for (bytes.remove_prefix(kSignature); bytes.size() >= kFrame;) {
    const size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(bytes.data()));
    const std::string_view name = bytes.substr(4, 4);
    if (name == "IEND" || length > bytes.size() - kFrame) break;
    refuse_if_unknown(name, bytes.substr(8, length));
    if (name == "eXIf") exif = bytes.substr(8, length);
    const bool is_text = name == "tEXt" || name == "zTXt" || name == "iTXt";
    if (is_text || name == "IHDR" || name == "PLTE") header += bytes.substr(0, kFrame + length);
    has_texts |= is_text;
    bytes.remove_prefix(kFrame + length);
  }
  if (!has_texts) return orientation_in(exif, {});
  header.append(4, '\0').append("IDAT");
  const PngReader file(header);
  png_textp texts = nullptr;
  const int count = png_get_text(file.png, file.info, &texts, nullptr);
  std::string_view xmp;
  for (const png_text& text : std::span(texts, count)) {
    const std::string_view key = text.key;
    if (key == "XML:com.adobe.xmp") xmp = text.text;
    if (key == "Raw profile type exif" && exif.empty()) exif = from_raw_profile(text.text);
  }
  return orientation_in(exif, xmp);
}

// A palette's transparency becomes a band of alpha beside the places.
Raster with_alpha(const Raster& places, std::span<const png_byte> alphas) {
  Raster raster(places.width, places.height, 2, Raster::uint8);
  raster.white = places.white;
  raster.palette = places.palette;
  raster.has_alpha = true;
  uint8_t* target = raster.bytes.data();
  for (const uint8_t place : places.bytes) {
    *target++ = place;
    *target++ = place < alphas.size() ? alphas[place] : 255;
  }
  return raster;
}

}  // namespace

Box png_size(std::string_view bytes) {
  const PngReader file(bytes);
  Box box{0, 0, static_cast<int>(png_get_image_width(file.png, file.info)),
          static_cast<int>(png_get_image_height(file.png, file.info))};
  if (read_chunks(bytes) >= 5) std::swap(box.width, box.height);
  return box;
}

Raster decode_png(std::string_view bytes) {
  const int orientation = read_chunks(bytes);
  const PngReader file(bytes);
  png_structp png = file.png;
  png_infop info = file.info;
  const int bits = png_get_bit_depth(png, info);
  const int colour_type = png_get_color_type(png, info);
  Raster raster(png_get_image_width(png, info), png_get_image_height(png, info),
                png_get_channels(png, info), bits == 16 ? Raster::uint16 : Raster::uint8);
  raster.white = (1 << bits) - 1;
  raster.has_alpha = (colour_type & PNG_COLOR_MASK_ALPHA) != 0;
  png_colorp colours = nullptr;
  int count = 0;
  if (colour_type == PNG_COLOR_TYPE_PALETTE) png_get_PLTE(png, info, &colours, &count);
  for (int place = 0; place < count; ++place)
    raster.palette.push_back({colours[place].red, colours[place].green, colours[place].blue});

  png_set_packing(png);
  png_set_swap(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < raster.height; ++y) png_read_row(png, raster.at(0, y), nullptr);
  }
  png_bytep alphas = nullptr;
  if (count > 0 && png_get_tRNS(png, info, &alphas, &count, nullptr) != 0)
    raster = with_alpha(raster, std::span(alphas, count));
  return upright(std::move(raster), orientation);
}

std::string write_png(const void* pixels, int64_t width, int64_t height, int64_t channels,
                      Raster::Depth depth) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width),
                  .height = static_cast<png_uint_32>(height),
                  .format = (channels == 3 ? PNG_FORMAT_FLAG_COLOR : 0U) |
                            (depth == Raster::uint16 ? PNG_FORMAT_FLAG_LINEAR : 0U)};
  // Most of this is never written, and so takes no memory.
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  const auto file = std::make_unique_for_overwrite<char[]>(size);  // NOLINT(*-avoid-c-arrays)
  if (png_image_write_to_memory(&image, file.get(), &size, 0, pixels, 0, nullptr) == 0)
    throw std::runtime_error(std::string("cannot make a PNG: ") + image.message);
  return {file.get(), size};
}

}  // namespace lockstep::data
