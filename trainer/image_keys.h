#pragma once

#include <lockstep/data/image_options.h>
#include <lockstep/export.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

/// The config keys that say how images are read: `data.image_size`, `data.channels`,
/// `data.value_range`, `data.check_range`, `data.background`, `data.mean` and `data.std`. They are
/// saved with the weights.
class LOCKSTEP_API ImageKeys {
 public:
  /// With `formats`, they apply only while `data.format` is one of those.
  void declare(Keys& keys, const std::vector<std::string>& formats = {});

  /// Checks the keys, and fills in those that are unset. It looks at a few of the images, of which
  /// `path_of` gives `count`, and throws if their values do not fit the range. They always do if
  /// each image `is_stretched` to fill it. Call it for each data set, and first for the training
  /// set.
  data::ImageOptions options(Context& context, int64_t count,
                             const std::function<std::filesystem::path(int64_t)>& path_of,
                             bool is_stretched = false);
  /// Whether the images that it last looked at have `data.image_size` already.
  bool all_have_the_size() const { return all_have_the_size_; }

 private:
  int64_t side_ = 224;
  std::optional<std::vector<int64_t>> sides_;
  std::optional<int64_t> channels_;
  std::optional<std::vector<double>> value_range_;
  std::optional<std::vector<double>> mean_;
  std::optional<std::vector<double>> std_;
  std::optional<std::string> background_;
  bool checks_range_ = true;
  bool all_have_the_size_ = false;
};

}  // namespace lockstep::trainer
