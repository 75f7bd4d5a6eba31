#include "segmenter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/weights.h>
#include <lockstep/trainer/tasks/common/stored_classes.h>

namespace lockstep::trainer::segment {
namespace {

constexpr int64_t kMostClasses = 2048;
// A larger input goes through windows even if the config asks for none.
constexpr int64_t kMostPixelsAtOnce = 1 << 22;
constexpr double kUsualOverlap = 0.25;
// A GPU wants several inputs at once. The CPU takes one, so its bits do not depend on the others.
constexpr int64_t kPixelsForGpu = 1 << 21;

}  // namespace

void Segmenter::declare(Keys& keys) {
  keys.add("model.num_classes", &num_classes_)
      .at_least(1)
      .at_most(kMostClasses)
      .fixed()
      .saved_with_weights();
  keys.add("segment.window_overlap", &window_overlap_)
      .at_least(0)
      .at_most(0.9)
      .saved_with_weights();
  graphs_.declare(keys);
}

io::Metadata Segmenter::open_weights(Context& context) {
  context_ = &context;
  file_ = context.open_weights();
  return file_ && !context.trains() ? file_->metadata : io::Metadata();
}

void Segmenter::build(Context& context, const SceneData& data) {
  const auto build_for = [&](int64_t classes) {
    torch::manual_seed(context.seed());
    return context.model_factory().build(context, {data.input_shape(), classes});
  };
  if (file_) {
    const Model one = build_for(1);
    head_ = Head::by_comparing(one, build_for(2));
    if (!num_classes_ && !context.trains())
      num_classes_ = head_.classes_in(strip_prefix(*one.module, *file_));
  }
  if (!num_classes_) num_classes_ = data.classes_in_keys();
  if (*num_classes_ < 1 || *num_classes_ > kMostClasses) {
    context.config().refuse(
        "model.num_classes",
        fmt::format("it is not set. Give the number of classes with the background, up to {}, or 1 "
                    "for a foreground alone.",
                    kMostClasses));
  }
  model_ = build_for(*num_classes_);
  graphs_.apply(context, model_);
}

void Segmenter::load(Context& context, const SceneData& data) {
  if (!file_) return;
  const std::vector<std::string> stored = stored_classes(context, file_->metadata);
  const auto names = data.has_names ? data.classes : std::vector<std::string>();
  const bool other_names = are_other_classes(stored, names);
  // Scores and predictions may go by new names, but not by those of other classes.
  for (size_t label = 0; !context.trains() && other_names && label < stored.size(); ++label) {
    const auto place = std::ranges::find(data.classes, stored[label]);
    if (place == data.classes.end() || std::cmp_equal(place - data.classes.begin(), label))
      continue;
    context.config().refuse("data.classes",
                            fmt::format("the weights have \"{}\" as class {}. Keep their order, or "
                                        "leave this key out.",
                                        stored[label], label));
  }
  const io::TensorFile file = model_.rename ? model_.rename(*file_) : *file_;
  head_.load(context, model_, strip_prefix(*model_.module, file), *num_classes_, stored, names);
}

at::Tensor Segmenter::checked(const at::Tensor& logits, const at::Tensor& input) const {
  if (logits.dim() != 4 || logits.size(1) != *num_classes_) {
    context_->config().refuse("model.name",
                              fmt::format("its forward gives {}, and not [batch, {}, H, W].",
                                          logits.sizes(), *num_classes_));
  }
  const at::Tensor wide = logits.to(at::kFloat);
  return size_of(wide) == size_of(input)
             ? wide
             : at::upsample_bilinear2d(wide, input.sizes().slice(2), false);
}

std::vector<at::Tensor> Segmenter::heads(const at::Tensor& input) const {
  const at::Tensor x = input.to(context_->dtype());
  std::vector<at::Tensor> all = model_.forward_with_auxiliary ? model_.forward_with_auxiliary(x)
                                                              : std::vector{model_.forward(x)};
  for (at::Tensor& logits : all) logits = checked(logits, input);
  return all;
}

void Segmenter::run(const WholeScenes& scenes, const data::Batch& batch,
                    const std::function<Mosaic::Sink(int64_t, const PreparedScene&)>& begin) const {
  const ProcessGroup& group = context_->group();
  const auto forward = [&](const at::Tensor& channels_last) {
    const at::Tensor input = channels_last.to(group.device()).permute({0, 3, 1, 2});
    return checked(model_.forward(input.to(context_->dtype())), input);
  };
  // Every rank asks from this one line, whether it has inputs left or not.
  const auto any_has_inputs = [&](bool has_inputs) { return group.any(has_inputs); };
  std::vector<at::Tensor> inputs;
  std::vector<std::shared_ptr<Mosaic>> owners;
  const auto flush = [&] {
    if (inputs.empty()) return;
    any_has_inputs(true);
    const at::Tensor logits = forward(at::stack(std::exchange(inputs, {})));
    for (size_t row = 0; row < owners.size(); ++row)
      owners[row]->add(logits[static_cast<int64_t>(row)]);
    owners.clear();
  };

  const int64_t most = group.device().is_cpu() ? 0 : kPixelsForGpu;
  for (const int64_t index : batch.indices) {
    const PreparedScene scene = scenes.prepared(batch, index);
    const bool slides = window_overlap_ || scene.size.pixels() > kMostPixelsAtOnce;
    const auto mosaic = std::make_shared<Mosaic>(
        scene.own, scene.size, slides ? scenes.preparation.size : scene.size,
        window_overlap_.value_or(kUsualOverlap), begin(index, scene));
    for (const data::Region& window : mosaic->windows()) {
      const at::Tensor input = scene.input(window).permute({1, 2, 0});
      if (!inputs.empty() && input.sizes() != inputs[0].sizes()) flush();
      inputs.push_back(input);
      owners.push_back(mosaic);
      if ((std::ssize(inputs) + 1) * window.height * window.width > most) flush();
    }
    // A large scene's labels should not wait for others.
    if (scene.own.pixels() > most) flush();
  }
  flush();
  // Under full sharding a forward is collective, so a rank that is done keeps the others company.
  const bool is_sharded = context_->config().get<std::string>("train.sharding") == "full";
  const auto [height, width] = scenes.preparation.size;
  while (any_has_inputs(false)) {
    if (is_sharded) forward(at::empty({0, height, width, scenes.scenes->channels()}));
  }
}

}  // namespace lockstep::trainer::segment
