#pragma once

#include <lockstep/data/images.h>
#include <lockstep/trainer/tasks/segment/mask_values.h>
#include <lockstep/trainer/tasks/segment/pairs.h>

namespace lockstep::trainer::segment {

struct Size {
  int64_t height = 0;
  int64_t width = 0;

  int64_t pixels() const { return height * width; }
  data::Region whole() const { return {0, 0, height, width}; }
  bool operator==(const Size&) const = default;
};

inline Size size_of(const at::Tensor& tensor) { return {tensor.size(-2), tensor.size(-1)}; }

/// One sample, decoded.
struct Scene {
  Size size;
  /// A window of the image at any scale, as new floats [channels, height, width] that lie
  /// channels-last. They are not normalised.
  std::function<at::Tensor(Size scaled, const data::Region& window)> pixels;
  /// As `MaskValues::labels` gives them. They are undefined for a prediction.
  at::Tensor labels;
};

/// The samples of a data set. All that reads throws std::invalid_argument for a bad one.
class Scenes {
 public:
  virtual ~Scenes() = default;

  virtual int64_t size() const = 0;
  /// Over all dates.
  virtual int64_t channels() const = 0;
  virtual int64_t dates() const { return 1; }
  virtual Scene open(int64_t index) const = 0;
  /// As it is stored.
  virtual data::StoredPixels mask(int64_t index) const = 0;

  /// The name that a prediction gets, and the one for messages.
  virtual std::string name_of(int64_t index) const { return std::to_string(index); }
  virtual std::string path_of(int64_t index) const { return name_of(index); }
  virtual std::string mask_path_of(int64_t index) const { return path_of(index); }
  /// Of some samples, as they are stored.
  virtual uint64_t checksum() const = 0;
};

/// `values` must outlive the result. `orientation` is the value of `data.mask_orientation`.
std::shared_ptr<Scenes> scenes_of_files(std::vector<Pair> pairs, const data::PixelOptions& pixels,
                                        const MaskValues& values,
                                        std::optional<std::string> orientation);
/// A safetensors file with "input" and, if they are needed, "labels".
std::shared_ptr<Scenes> scenes_of_tensors(const std::filesystem::path& path, bool needs_labels,
                                          const MaskValues& values);

}  // namespace lockstep::trainer::segment
