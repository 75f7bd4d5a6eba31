#pragma once

#include <lockstep/data/image_options.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

/// The config keys that say how images are read: `data.image_size`, `data.channels`,
/// `data.value_range`, `data.mean` and `data.std`. They are saved with the weights.
class ImageKeys {
 public:
  /// With `formats`, they apply only while `data.format` is one of those.
  void declare(Keys& keys, const std::vector<std::string>& formats = {});

  /// Checks the keys, and fills in those that are unset. It looks at a few of the images, of which
  /// `path_of` gives `count`, and warns if their values do not fit the range.
  data::ImageOptions options(Context& context, int64_t count,
                             const std::function<std::filesystem::path(int64_t)>& path_of);

 private:
  int64_t side_ = 224;
  std::optional<std::vector<int64_t>> sides_;
  std::optional<int64_t> channels_;
  std::optional<std::vector<double>> value_range_;
  std::optional<std::vector<double>> mean_;
  std::optional<std::vector<double>> std_;
};

}  // namespace lockstep::trainer
