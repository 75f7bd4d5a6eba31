#include <png.h>

#include <memory>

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

  int orientation() const {
    png_bytep exif = nullptr;
    png_uint_32 size = 0;
    png_get_eXIf_1(png, info, &size, &exif);
    return exif_orientation({reinterpret_cast<const char*>(exif), size});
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

}  // namespace

Box png_size(std::string_view bytes) {
  const PngReader file(bytes);
  Box box{0, 0, static_cast<int>(png_get_image_width(file.png, file.info)),
          static_cast<int>(png_get_image_height(file.png, file.info))};
  if (file.orientation() >= 5) std::swap(box.width, box.height);
  return box;
}

Raster decode_png(std::string_view bytes) {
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
  return upright(std::move(raster), file.orientation());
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
