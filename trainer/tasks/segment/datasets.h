#pragma once

#include <lockstep/data/dataset.h>
#include <lockstep/trainer/tasks/segment/augmentation.h>

namespace lockstep::trainer::segment {

/// Scenes as the trainer loads them.
class SceneDataset : public data::Dataset {
 public:
  SceneDataset(std::shared_ptr<const Scenes> scenes, Preparation preparation)
      : scenes(std::move(scenes)), preparation(std::move(preparation)) {}

  int64_t size() const override { return scenes->size(); }
  std::string name_of(int64_t index) const override { return scenes->path_of(index); }
  uint64_t fingerprint() const override { return scenes->checksum(); }

  std::shared_ptr<const Scenes> scenes;
  Preparation preparation;
};

/// For training. A batch has "input", "labels" as int16, and on the host "pixels", with a row from
/// `count_pixels` for each sample.
class Crops final : public SceneDataset {
 public:
  Crops(std::shared_ptr<const Scenes> scenes, Preparation preparation, Augmentation augmentation,
        int64_t classes)
      : SceneDataset(std::move(scenes), std::move(preparation)),
        augmentation_(std::move(augmentation)),
        classes_(classes) {}

  data::Batch load(const data::Request& request) const override;

 private:
  Augmentation augmentation_;
  int64_t classes_;
};

/// A scene that is ready for the model.
struct PreparedScene {
  /// That of the image and its mask, and that at which the model sees it.
  Size own;
  Size size;
  /// A part of the model's input.
  std::function<at::Tensor(const data::Region&)> input;
  /// At the scene's own size. They are undefined for a prediction.
  at::Tensor labels;
  /// Gives the scene itself. A large one is not decoded again for that.
  std::function<Scene()> open;
};

/// For validation and prediction. Scenes differ in size, so take them from a batch with `prepared`.
class WholeScenes final : public SceneDataset {
 public:
  using SceneDataset::SceneDataset;

  data::Batch load(const data::Request& request) const override;
  PreparedScene prepared(const data::Batch& batch, int64_t index) const;

 private:
  PreparedScene prepare(int64_t index) const;
};

}  // namespace lockstep::trainer::segment
