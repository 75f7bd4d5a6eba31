#pragma once

#include <lockstep/trainer/image_keys.h>
#include <lockstep/trainer/tasks/segment/datasets.h>

namespace lockstep::trainer::segment {

/// The config's keys for the data, and the data sets that they describe.
class SceneData {
 public:
  void declare(Keys& keys);

  /// Finds the samples. `of_weights` is the metadata of weights that are being scored.
  void find(Context& context, const io::Metadata& of_weights);
  /// Of the model's input.
  std::vector<int64_t> input_shape() const;
  /// The number of classes that the keys imply, or 0.
  int64_t classes_in_keys() const;
  /// Makes the data sets, once the model's number of classes is known. It reads every mask.
  void open(Context& context, int64_t num_classes);

  void save(io::Metadata& metadata) const;

  /// Each class's pixels over all readable masks, and last the ignored ones. It reads every
  /// `step`-th mask from `first` on.
  std::vector<int64_t> count(const Config& config, const Scenes& scenes, int64_t first = 0,
                             int64_t step = 1) const;

  /// A binary task has two. One that the config does not name goes by its number.
  std::vector<std::string> classes;
  bool has_names = false;
  std::shared_ptr<Crops> train;
  std::shared_ptr<WholeScenes> val;

 private:
  void find_files(Context& context);
  void find_tensors(Context& context);
  void settle_masks(Context& context);

  std::string format_ = "masks";
  double val_fraction_ = 0;
  std::string resize_ = "stretch";
  std::optional<std::string> mask_orientation_;
  PairKeys pair_keys_;
  ImageKeys image_keys_;
  MaskValues values_;
  Augmentation augmentation_;
  Preparation preparation_;
  std::shared_ptr<Scenes> train_scenes_;
  std::shared_ptr<Scenes> val_scenes_;
};

}  // namespace lockstep::trainer::segment
