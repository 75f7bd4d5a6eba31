#pragma once

#include <lockstep/trainer/model.h>
#include <lockstep/trainer/tasks/common/graphs_key.h>
#include <lockstep/trainer/tasks/common/head.h>
#include <lockstep/trainer/tasks/segment/mosaic.h>
#include <lockstep/trainer/tasks/segment/scene_data.h>

namespace lockstep::trainer::segment {

/// The config's model with its starting weights, and how it is run over whole scenes.
class Segmenter {
 public:
  void declare(Keys& keys);

  /// Returns the metadata of weights that are being scored, and otherwise nothing.
  io::Metadata open_weights(Context& context);
  /// Settles the number of classes, and builds the model for that data.
  void build(Context& context, const SceneData& data);
  /// Gives the model the file's weights, once the classes have their names.
  void load(Context& context, const SceneData& data);

  const Model& model() const { return model_; }
  int64_t num_classes() const { return *num_classes_; }

  /// The logits of each head in training, in fp32 and at the input's size.
  std::vector<at::Tensor> heads(const at::Tensor& input) const;

  /// Collective. Runs the model over each scene of a batch. `begin` gives the sink for its logits.
  void run(const WholeScenes& scenes, const data::Batch& batch,
           const std::function<Mosaic::Sink(int64_t index, const PreparedScene&)>& begin) const;

 private:
  at::Tensor checked(const at::Tensor& logits, const at::Tensor& input) const;

  std::optional<int64_t> num_classes_;
  std::optional<double> window_overlap_;

  const Context* context_ = nullptr;
  std::optional<io::TensorFile> file_;
  Head head_;
  Model model_;
  GraphsKey graphs_;
};

}  // namespace lockstep::trainer::segment
