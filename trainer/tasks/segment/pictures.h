#pragma once

#include <lockstep/trainer/tasks/segment/scenes.h>

// Pictures are floats [3, height, width], from 0 to 1.
namespace lockstep::trainer::segment {

/// That size, or the same shape with no side above `longest`.
Size at_most(Size size, int64_t longest);

/// The scene's last date, or its first bands.
at::Tensor picture_of(const Scene& scene, int64_t dates, Size size);
/// Each class in its colour from PASCAL VOC, and what is ignored in white.
at::Tensor picture_of(const at::Tensor& labels, Size size);

/// Writes predictions/NAME.png with the labels as its values, and overlays/NAME.png.
void write_prediction(const std::filesystem::path& folder, const Scenes& scenes, int64_t index,
                      const Scene& scene, const at::Tensor& labels, int64_t classes);

}  // namespace lockstep::trainer::segment
