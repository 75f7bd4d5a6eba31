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
    const Raster raster = decode_raster(bytes);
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
  const at::Tensor values = image.detach().cpu();
  const at::Tensor levels = values.is_floating_point()
                                ? values.to(at::kFloat).nan_to_num().mul(255).round()
                                : values.to(at::kLong);
  const at::Tensor bytes = levels.clamp(0, 255).to(at::kByte).permute({1, 2, 0}).contiguous();
  return write_png(bytes.data_ptr<uint8_t>(), bytes.size(1), bytes.size(0), bytes.size(2));
}

ImageInfo inspect_image(const std::filesystem::path& path) {
  return with_bytes_of(path, [](std::string_view bytes) {
    const Raster raster = decode_raster(bytes);
    return ImageInfo{raster.colours(), stored_range(raster), raster.white};
  });
}

}  // namespace lockstep::data
