#pragma once

#include <lockstep/trainer/image_keys.h>
#include <lockstep/trainer/tasks/classify/image_files.h>

namespace lockstep::trainer::classify {

/// The keys under `data`, and the datasets that they name.
class ClassData {
 public:
  void declare(Keys& keys);
  /// `stored_classes` are those of the weights, if they say. `eval` and `predict` keep to them.
  void open(Context& context, const std::vector<std::string>& stored_classes);

  std::shared_ptr<LabelledData> train;
  std::shared_ptr<LabelledData> val;
  /// Empty for data whose classes are numbers.
  std::vector<std::string> classes;

 private:
  void open_image_files(Context& context);
  ImageFiles find(Context& context, const std::filesystem::path& source, bool needs_labels,
                  const std::vector<std::string>& known) const;
  data::ImageOptions options_for(Context& context, const ImageFiles& images);

  std::string format_ = "image_folder";
  double val_fraction_ = 0;
  std::string augment_ = "none";
  bool vertical_flip_ = false;
  double rotation_ = 0;
  std::optional<double> crop_pct_;
  std::optional<std::string> similar_classes_;
  ImageKeys image_keys_;
  TableKeys table_keys_;
};

/// The names as JSON, in which bytes that are no UTF-8 are lost.
std::string json_of(const std::vector<std::string>& names);

}  // namespace lockstep::trainer::classify
