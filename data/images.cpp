#include "images.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/data/images/png.h>
#include <lockstep/data/images/transforms.h>
#include <lockstep/io/file.h>

namespace lockstep::data {
namespace {

constexpr uint64_t kLargestImageFile = uint64_t{1} << 30;

template <class Decode>
auto with_bytes_of(const std::filesystem::path& path, const Decode& decode) {
  const io::InputFile file(path);
  try {
    return decode(file.read_all(kLargestImageFile));
  } catch (const BadImage& fault) {
    file.refuse(fault.what());
  }
}

}  // namespace

at::Tensor read_image(const std::filesystem::path& path, const PixelOptions& options) {
  return with_bytes_of(path, [&](std::string_view bytes) {
    const Raster raster = as_picture(decode_raster(bytes), options);
    const RowReader read_row(raster, options);
    const at::Tensor pixels =
        at::empty({raster.height, raster.width, options.channels}, at::kFloat);
    for (int y = 0; y < raster.height; ++y)
      read_row(0, y, raster.width, pixels.data_ptr<float>() + (y * pixels.stride(0)));
    return pixels.permute({2, 0, 1});
  });
}

void load_image(const std::filesystem::path& path, const ImageOptions& options, Random& random,
                const at::Tensor& target) {
  const size_t channels = options.pixels.channels;
  const std::array<int64_t, 3> shape{options.height, options.width, options.pixels.channels};
  TORCH_CHECK(target.sizes() == at::IntArrayRef(shape) && target.is_contiguous() && target.is_cpu(),
              "load_image needs a contiguous target of [height, width, channels] on the CPU.");
  TORCH_CHECK(options.mean.size() == channels && options.std.size() == channels,
              "load_image needs a mean and a std for each channel.");
  TORCH_CHECK(options.augment != Augment::imagenet || channels == 3,
              "RandAugment needs 3 channels.");
  with_bytes_of(path, [&](std::string_view bytes) {
    transform_image(bytes, options, random, target.data_ptr<float>());
  });
}

std::string encode_png(const at::Tensor& image) {
  if (image.dim() != 3 || (image.size(0) != 1 && image.size(0) != 3) || image.numel() == 0) {
    throw std::invalid_argument(
        fmt::format("a PNG is made of [1 or 3, height, width], and not of {}.", image.sizes()));
  }
  at::Tensor levels = image.detach().cpu();
  const bool deep = levels.scalar_type() == at::kUInt16;
  if (levels.is_floating_point()) levels = levels.to(at::kFloat).nan_to_num().mul(255).round();
  if (!deep && levels.scalar_type() != at::kByte)
    levels = levels.to(at::kFloat).clamp(0, 255).to(at::kByte);
  const at::Tensor pixels = levels.permute({1, 2, 0}).contiguous();
  return write_png(pixels.data_ptr(), pixels.size(1), pixels.size(0), pixels.size(2),
                   deep ? Raster::uint16 : Raster::uint8);
}

// 8-bit RGB has a faster filter. All else stays as it was stored, so that 16 bits stay 16.
struct DecodedImage::Pixels {
  Pixels(Raster decoded, const PixelOptions& options)
      : whole{0, 0, decoded.width, decoded.height}, orientation(decoded.orientation) {
    decoded = as_picture(std::move(decoded), options);
    if (options.channels == 3 && !options.value_range && fits_rgb(decoded)) {
      rgb = to_rgb(std::move(decoded));
    } else {
      read_row.emplace(raster.emplace(std::move(decoded)), options);
    }
  }

  Box whole;
  int orientation;
  Image rgb;
  std::optional<Raster> raster;
  std::optional<RowReader> read_row;
};

DecodedImage::DecodedImage(const std::filesystem::path& path, const PixelOptions& options)
    : pixels_(with_bytes_of(path, [&](std::string_view bytes) {
        return std::make_shared<const Pixels>(decode_raster(bytes), options);
      })) {}

int64_t DecodedImage::height() const { return pixels_->whole.height; }
int64_t DecodedImage::width() const { return pixels_->whole.width; }
int DecodedImage::orientation() const { return pixels_->orientation; }

at::Tensor DecodedImage::resize(int64_t height, int64_t width, const Region& window,
                                Interpolation interpolation) const {
  TORCH_CHECK(std::min(window.top, window.left) >= 0 && std::min(window.height, window.width) > 0 &&
                  window.top + window.height <= height && window.left + window.width <= width &&
                  std::max(height, width) <= INT32_MAX,
              "DecodedImage::resize needs a window that lies inside the scaled image.");
  const auto& [whole, orientation, rgb, raster, read_row] = *pixels_;
  const Box box{static_cast<int>(window.left), static_cast<int>(window.top),
                static_cast<int>(window.width), static_cast<int>(window.height)};
  const Box scaled{0, 0, static_cast<int>(width), static_cast<int>(height)};
  const at::Tensor result =
      at::empty({box.height, box.width, read_row ? read_row->channels() : 3}, at::kFloat);
  auto* target = result.data_ptr<float>();
  const auto copy_rgb = [&](const Image& image, int x, int y) {
    for (int row = y; row < y + box.height; ++row) {
      target = std::transform(image.at(x, row), image.at(x, row) + (size_t{3} * box.width), target,
                              [](uint8_t value) { return static_cast<float>(value) / 255; });
    }
  };
  if (read_row) {
    data::resize(*read_row, whole, scaled.width, scaled.height, box, target, interpolation);
  } else if (height == whole.height && width == whole.width) {
    copy_rgb(rgb, box.x, box.y);
  } else {
    copy_rgb(data::resize(rgb, whole, scaled.width, scaled.height, box, interpolation), 0, 0);
  }
  return result.permute({2, 0, 1});
}

StoredPixels read_stored_pixels(const std::filesystem::path& path, int orientation) {
  const auto raster = std::make_shared<Raster>(with_bytes_of(path, decode_raster));
  const int own = raster->orientation;
  if (own == 1) *raster = upright(std::move(*raster), orientation);
  const std::map<Raster::Depth, at::ScalarType> dtypes{
      {Raster::uint8, at::kByte}, {Raster::uint16, at::kUInt16}, {Raster::float32, at::kFloat}};
  const auto view = [&](void* bytes, at::IntArrayRef shape, at::ScalarType dtype) {
    return at::from_blob(bytes, shape, [raster](void*) {}, dtype);
  };
  at::Tensor bands = view(raster->bytes.data(), {raster->height, raster->width, raster->bands},
                          dtypes.at(raster->depth));
  std::optional<double> missing = raster->missing;
  if (raster->is_inverted) {
    bands = (raster->white - bands.to(at::kFloat)).to(bands.scalar_type());
    if (missing) missing = raster->white - *missing;
  }
  StoredPixels stored{.values = bands.narrow(2, 0, raster->bands - (raster->has_alpha ? 1 : 0)),
                      .alpha = raster->has_alpha ? bands.select(2, -1) : at::Tensor(),
                      .white = raster->white,
                      .is_lossy = raster->is_lossy,
                      .missing = missing,
                      .orientation = own};
  if (!raster->palette.empty())
    stored.palette = view(raster->palette.data(), {std::ssize(raster->palette), 3}, at::kByte);
  return stored;
}

std::pair<int64_t, int64_t> image_size(const std::filesystem::path& path) {
  const Box whole = with_bytes_of(path, upright_size);
  return {whole.height, whole.width};
}

ImageInfo inspect_image(const std::filesystem::path& path) {
  return with_bytes_of(path, [](std::string_view bytes) {
    const Raster raster = decode_raster(bytes);
    return ImageInfo{raster.colours(), stored_range(raster), raster.white, raster.height,
                     raster.width};
  });
}

}  // namespace lockstep::data
