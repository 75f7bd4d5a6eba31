#include "pictures.h"

#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/segment/preparation.h>

namespace lockstep::trainer::segment {
namespace {

constexpr int64_t kLongestOverlay = 2048;

// A label's bits are dealt out to red, green and blue in turn, from their highest bit down.
at::Tensor colour_table(int64_t classes) {
  const at::Tensor table = at::zeros({classes + 1, 3});
  auto* const values = table.data_ptr<float>();
  for (int64_t label = 0; label < classes; ++label) {
    for (int bit = 0; label >> bit != 0; ++bit)
      values[(3 * (label + 1)) + (bit % 3)] +=
          static_cast<float>(((label >> bit) & 1) << (7 - (bit / 3))) / 255;
  }
  table[0].fill_(1);
  return table;
}

}  // namespace

Size at_most(Size size, int64_t longest) {
  const int64_t own = std::max({size.height, size.width, longest});
  return {std::max<int64_t>(size.height * longest / own, 1),
          std::max<int64_t>(size.width * longest / own, 1)};
}

at::Tensor picture_of(const Scene& scene, int64_t dates, Size size) {
  const at::Tensor bands = scene.pixels(size, size.whole()).chunk(dates).back();
  const at::Tensor shown = bands.narrow(0, 0, bands.size(0) >= 3 ? 3 : 1).expand({3, -1, -1});
  // The scale of floats is not known, so those beyond the range are squeezed into it.
  const double low = std::min(shown.min().item<double>(), 0.0);
  return (shown - low) / (std::max(shown.max().item<double>(), 1.0) - low);
}

at::Tensor picture_of(const at::Tensor& labels, Size size) {
  const at::Tensor rows = resize_labels(labels, size, size.whole()).to(at::kLong) + 1;
  return at::embedding(colour_table(rows.max().item<int64_t>()), rows).permute({2, 0, 1});
}

void write_prediction(const std::filesystem::path& folder, const Scenes& scenes, int64_t index,
                      const Scene& scene, const at::Tensor& labels, int64_t classes) {
  const auto write = [&](const char* kind, const at::Tensor& image) {
    const std::filesystem::path path = folder / kind / (scenes.name_of(index) + ".png");
    io::create_folder(path.parent_path());
    io::write_file(path, data::encode_png(image));
  };
  write("predictions", labels.to(classes <= 256 ? at::kByte : at::kUInt16).unsqueeze(0));
  const Size size = at_most(size_of(labels), kLongestOverlay);
  const at::Tensor image = picture_of(scene, scenes.dates(), size);
  // Class 0 is black, and mostly the background, so it leaves the image as it is.
  const at::Tensor colours = picture_of(labels, size);
  write("overlays", at::lerp(image, colours, 0.5 * (colours.amax(0) > 0)));
}

}  // namespace lockstep::trainer::segment
