#pragma once

#include <lockstep/trainer/tasks/segment/scenes.h>

namespace lockstep::trainer::segment {

/// What is done to every image, in training and after it.
struct Preparation {
  /// The size that an image is brought to, before any random scale.
  Size resized(Size own) const;

  /// The values that stand for black and white in that scene.
  data::ValueRange range_of(const Scene& scene) const;
  /// Returns what normalises the windows of such a scene, in place.
  std::function<void(const at::Tensor& pixels)> normalizer(data::ValueRange range) const;

  /// Of a training crop, and of a window.
  Size size;
  bool stretches = true;
  /// Without stretching: the limits of the longer and of the shorter side, if there are any.
  std::vector<int64_t> fit = {};
  bool min_max = false;
  /// For the channels of all dates. They are empty to leave the values as they are.
  std::vector<float> mean = {};
  std::vector<float> std = {};
};

/// The window of a mask that is scaled to that size. Each pixel takes its nearest label.
at::Tensor resize_labels(const at::Tensor& labels, Size scaled, const data::Region& window);

/// How many pixels each class has, and last the ignored ones.
std::vector<int64_t> count_pixels(const at::Tensor& labels, int64_t classes);

}  // namespace lockstep::trainer::segment
