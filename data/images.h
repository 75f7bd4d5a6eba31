#pragma once

#include <filesystem>

#include <ATen/core/Tensor.h>

#include <lockstep/data/image_options.h>
#include <lockstep/data/random.h>
#include <lockstep/export.h>

// JPEG, PNG, WebP, TIFF and BMP files. They are decoded by their content, and turned upright. A bad
// one throws std::invalid_argument with its path.
namespace lockstep::data {

/// Floats [channels, height, width], from 0 to 1.
LOCKSTEP_API at::Tensor read_image(const std::filesystem::path& path,
                                   const PixelOptions& options = {});

/// Crops, augments and normalises an image, and decodes no more of it than it must. `target` is
/// fp32 [height, width, channels] and contiguous, such as a row of a batch.
LOCKSTEP_API void load_image(const std::filesystem::path& path, const ImageOptions& options,
                             Random& random, const at::Tensor& target);

/// A rectangle of pixels.
struct Region {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
};

/// An image in as little memory as its pixels take, of which any part can be read at any scale.
class LOCKSTEP_API DecodedImage {
 public:
  explicit DecodedImage(const std::filesystem::path& path, const PixelOptions& options = {});

  int64_t height() const;
  int64_t width() const;
  /// The file's EXIF orientation, from 1 to 8, which has been undone.
  int orientation() const;

  /// The `window` of the image once it is scaled to height × width, as floats [channels, height,
  /// width] from 0 to 1 that lie channels-last. Nothing outside the window is computed.
  at::Tensor resize(int64_t height, int64_t width, const Region& window,
                    Interpolation interpolation = Interpolation::bilinear) const;

 private:
  struct LOCKSTEP_HIDDEN Pixels;

  std::shared_ptr<const Pixels> pixels_;
};

/// The numbers in a file, such as a mask's, with nothing scaled or looked up.
struct StoredPixels {
  /// [height, width, bands], as uint8, uint16 or fp32. Alpha is left out.
  at::Tensor values;
  /// [colours, 3] as uint8, if the values are places in a palette.
  at::Tensor palette;
  /// [height, width], if the file has alpha.
  at::Tensor alpha;
  /// The largest value that the file's bits can hold, and whether its compression only comes near
  /// the values that it was given, as JPEG does.
  double white = 255;
  bool is_lossy = false;
  /// The value that the file declares as missing data.
  std::optional<double> missing = {};
  /// The file's own EXIF orientation, which has been undone.
  int orientation = 1;
};

/// A file without an orientation of its own is turned as one with `orientation` would be.
LOCKSTEP_API StoredPixels read_stored_pixels(const std::filesystem::path& path,
                                             int orientation = 1);

/// A PNG file of [1 or 3, height, width]. Floats go from 0 to 1, and integers to 255. Only uint16
/// makes a file of 16 bits.
LOCKSTEP_API std::string encode_png(const at::Tensor& image);

struct ImageInfo {
  /// Without alpha.
  int channels = 0;
  /// The 1st and the 99th percentile of the stored values, and the value that stands for white by
  /// default.
  ValueRange values;
  double white = 0;
  /// Upright.
  int height = 0;
  int width = 0;
};

LOCKSTEP_API ImageInfo inspect_image(const std::filesystem::path& path);

/// Its height and width, mostly without decoding it.
LOCKSTEP_API std::pair<int64_t, int64_t> image_size(const std::filesystem::path& path);

/// By its extension, in any case, or else by its first bytes.
LOCKSTEP_API bool is_image(const std::filesystem::path& path);

/// What lies under a folder, at any depth. Paths start from that folder and are in bytewise order.
struct Listing {
  std::vector<std::string> images;
  /// Files that look like images of another format, such as GIF, HEIC or DICOM. A raw file or an
  /// array beside an image of its name is only ignored.
  std::vector<std::string> unsupported;
  /// Hidden files and folders, other files, and empty folders.
  std::vector<std::string> ignored;
};

LOCKSTEP_API Listing list_images(const std::filesystem::path& folder);

}  // namespace lockstep::data
