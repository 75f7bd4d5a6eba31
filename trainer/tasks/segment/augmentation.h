#pragma once

#include <lockstep/data/random.h>
#include <lockstep/trainer/tasks/segment/preparation.h>

namespace lockstep::trainer::segment {

/// Makes a training crop of a scene. The image and its mask move together, and no label is
/// interpolated. What lies outside the image is 0 after normalising, and is ignored.
class Augmentation {
 public:
  void declare(Keys& keys);
  /// Checks the keys, and gives the unset ones what `data.augment` stands for.
  void open(const Config& config);

  /// Writes fp32 [height, width, channels] and int16 [height, width], of `preparation.size`.
  void apply(const Scene& scene, const Preparation& preparation, int64_t dates, int64_t classes,
             data::Random& random, const at::Tensor& pixels, const at::Tensor& labels) const;

 private:
  std::pair<data::Region, at::Tensor> choose_crop(const Scene& scene, Size scaled, Size wanted,
                                                  int64_t classes, data::Random& random) const;

  std::string preset_ = "none";
  std::optional<std::vector<double>> scale_;
  double largest_class_share_ = 1;
  std::optional<bool> horizontal_flip_;
  bool vertical_flip_ = false;
  double rotation_ = 0;
  std::optional<bool> color_jitter_;
};

}  // namespace lockstep::trainer::segment
