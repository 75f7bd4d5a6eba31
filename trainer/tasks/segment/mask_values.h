#pragma once

#include <lockstep/data/images.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer::segment {

/// The label of a pixel that counts for nothing.
inline constexpr int16_t kIgnored = -1;

/// What the values in a mask mean. A value is a number, or a colour such as "#800000".
class MaskValues {
 public:
  void declare(Keys& keys);

  /// Reads the keys. Where the config has none, it takes what `save` gave those weights.
  void open(const Config& config, const io::Metadata& of_weights);
  void save(io::Metadata& metadata) const;

  /// The number of classes that the table names, or 0 without one.
  int64_t classes_in_table() const;
  /// Call it before `labels`. One class stands for background and foreground.
  void set_classes(const Config& config, int64_t num_classes);

  /// Class numbers and kIgnored, as int16 [height, width]. It throws std::invalid_argument, with
  /// that name, for a value that means nothing.
  at::Tensor labels(const data::StoredPixels& mask, const std::string& name) const;

 private:
  int16_t label_of(double value, const std::string& name) const;

  std::vector<std::string> listed_;
  NumberMap mapped_;
  std::optional<std::vector<std::string>> ignored_;
  bool reduce_zero_label_ = false;
  std::optional<double> threshold_;

  std::map<int64_t, int16_t> table_;
  bool has_colours_ = false;
  int64_t classes_in_table_ = 0;
  int64_t num_classes_ = 0;
};

}  // namespace lockstep::trainer::segment
