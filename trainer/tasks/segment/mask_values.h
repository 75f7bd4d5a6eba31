#pragma once

#include <lockstep/trainer/tasks/segment/mask_survey.h>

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
  /// One class stands for background and foreground.
  void set_classes(const Config& config, int64_t num_classes);

  /// Then decides what the keys leave open, once for all masks, and refuses values that have two
  /// readings. Returns the masks with a value that means nothing.
  MaskSurvey::Masks settle(Context& context, const MaskSurvey& survey,
                           const std::function<std::string(int64_t)>& name_of);

  /// These throw std::invalid_argument with that name: the first for a file that can be no mask,
  /// and the second for a value that means nothing.
  data::StoredPixels checked(data::StoredPixels mask, const std::string& name) const;
  /// Class numbers and kIgnored, as int16 [height, width].
  at::Tensor labels(const data::StoredPixels& mask, const std::string& name) const;

 private:
  class Decision;
  enum class Source { values, colors, alpha };

  static std::optional<double> number_in(const MaskPixel& pixel, Source source);
  bool is_listed(double number) const;
  std::optional<int16_t> label_of(double number) const;
  std::optional<int16_t> label_of(const MaskPixel& pixel, Source source) const;
  [[noreturn]] void refuse(const MaskPixel& pixel, const std::string& name) const;

  std::vector<std::string> listed_;
  NumberMap mapped_;
  std::optional<std::vector<std::string>> ignored_;
  bool reduce_zero_label_ = false;
  std::optional<double> threshold_;
  std::optional<std::string> source_name_;

  Source source_ = Source::values;
  /// What `mapped_` and `ignored_` list.
  std::map<double, int16_t> table_;
  bool has_colours_ = false;
  int64_t classes_in_table_ = 0;
  int64_t num_classes_ = 0;
};

}  // namespace lockstep::trainer::segment
