// Semantic segmentation: a class for each pixel.
#include <fmt/format.h>

#include <lockstep/core/sampler.h>
#include <lockstep/trainer/tasks/segment/models.h>
#include <lockstep/trainer/tasks/segment/objective.h>
#include <lockstep/trainer/tasks/segment/pictures.h>
#include <lockstep/trainer/tasks/segment/scores.h>
#include <lockstep/trainer/tasks/segment/segmenter.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer {
namespace segment {
namespace {

// Writes the likeliest classes of a strip into a scene's labels. Returns true after the last strip.
bool take_strip(const at::Tensor& labels, int64_t top, const at::Tensor& logits) {
  const at::Tensor best = logits.size(0) == 1 ? logits[0] > 0 : std::get<1>(logits.max(0));
  labels.narrow(0, top, best.size(0)).copy_(best.to(at::kShort));
  return top + best.size(0) == labels.size(0);
}

// Collective. Each micro-batch also gets the whole share's "pixels", as "of_step".
std::vector<data::Batch> cut_up(const ProcessGroup& group, const data::Batch& share,
                                int64_t limit) {
  const int64_t largest = std::max<int64_t>(group.reduce(share.size(), Reduce::max), 1);
  std::vector<data::Batch> batches((largest + limit - 1) / limit);
  for (int64_t part = 0; part < std::ssize(batches); ++part) {
    const auto [begin, size] = share_of(share.size(), part, std::ssize(batches));
    data::Batch& batch = batches[part];
    for (const auto& [name, tensor] : share.tensors)
      batch.tensors[name] = tensor.narrow(0, begin, size);
    batch.tensors["of_step"] = share["pixels"];
    batch.indices.assign(share.indices.begin() + begin, share.indices.begin() + begin + size);
  }
  return batches;
}

class Segment final : public Task {
 public:
  void declare(Keys& keys) override {
    segmenter_.declare(keys);
    data_.declare(keys);
    objective_.declare(keys);
  }

  void setup(Context& context) override {
    context_ = &context;
    data_.find(context, segmenter_.open_weights(context));
    segmenter_.build(context, data_);
    data_.open(context, segmenter_.num_classes());
    segmenter_.load(context, data_);
    objective_.open(context, data_, segmenter_.num_classes());
    model = segmenter_.model().module;
    train = data_.train;
    val = data_.val;
    unit = "pixels";
    monitor = {"miou", true};
    const auto& limit = context.config().get<std::optional<int64_t>>("train.micro_batch_size");
    if (train && limit && objective_.needs_whole_step()) {
      make_micro_batches = [this, limit](const data::Batch& share, Step& step) {
        return step.training ? cut_up(context_->group(), share, *limit) : std::vector{share};
      };
    }
    if (val)
      metrics.push_back(scores_ = std::make_shared<PixelScores>(data_.val->scenes, data_.classes));
  }

  nn::Weights weights(Context& /*context*/) override { return segmenter_.model().weights; }

  Loss loss(const data::Batch& batch, Step& step) override {
    if (!step.training) return validation_loss(batch);
    Loss loss;
    for (const at::Tensor& logits : segmenter_.heads(batch["input"])) {
      const Loss own =
          objective_.loss(objective_.sums(logits, batch["labels"], true), batch["pixels"],
                          batch[batch.tensors.contains("of_step") ? "of_step" : "pixels"], true);
      loss = {loss.sum.defined() ? loss.sum + (objective_.auxiliary_weight() * own.sum) : own.sum,
              own.count, own.weight};
    }
    return loss;
  }

  void predict(const data::Batch& batch, const std::filesystem::path& folder) override {
    segmenter_.run(*data_.val, batch, [&](int64_t index, const PreparedScene& scene) {
      return [&, index, open = scene.open,
              labels = at::empty({scene.own.height, scene.own.width}, at::kShort)](
                 int64_t top, const at::Tensor& logits) {
        if (take_strip(labels, top, logits))
          write_prediction(folder, *data_.val->scenes, index, open(), labels,
                           std::ssize(data_.classes));
      };
    });
    predicted_ += batch.size();
  }

  std::string finish_predictions(const ProcessGroup& group,
                                 const std::filesystem::path& folder) override {
    return fmt::format("Wrote {} masks to {}, and their overlays to {}.", group.reduce(predicted_),
                       (folder / "predictions").string(), (folder / "overlays").string());
  }

  void save(const ProcessGroup& group, const std::filesystem::path& folder,
            const io::Metadata& metadata) override {
    io::Metadata all = metadata;
    data_.save(all);
    Task::save(group, folder, all);
  }

  std::string describe_data() const override {
    const ProcessGroup& group = context_->group();
    const Scope slow = group.slow_section("counting the pixels of each class");
    const auto shares = [&](const SceneDataset* dataset) {
      if (dataset == nullptr) return at::zeros({std::ssize(data_.classes) + 1});
      const at::Tensor counts =
          at::tensor(data_.count(context_->config(), *dataset->scenes, group.rank(), group.size()))
              .to(group.device());
      group.all_reduce(counts);
      return (100 * counts.to(at::kDouble) / counts.sum().clamp_min(1)).cpu();
    };
    const std::array both{shares(data_.train.get()), shares(data_.val.get())};
    std::string text =
        fmt::format("{} classes, with their shares of the pixels\n{:>9} {:>9}  class\n",
                    data_.classes.size(), "train", "val");
    for (int64_t label = 0; label <= std::ssize(data_.classes); ++label) {
      text += fmt::format("{:8.2f}% {:8.2f}%  {}\n", both[0][label].item<double>(),
                          both[1][label].item<double>(),
                          label < std::ssize(data_.classes) ? data_.classes[label] : "(ignored)");
    }
    return text;
  }

 private:
  // At each mask's own size, as the scores are.
  Loss validation_loss(const data::Batch& batch) {
    const c10::Device device = context_->group().device();
    const auto floats = at::dtype(at::kFloat).device(device);
    const LossSums all{at::zeros({}, floats),
                       at::zeros({batch.size(), 2, segmenter_.num_classes()}, floats)};
    const int64_t classes = std::ssize(data_.classes);
    const at::Tensor pixels = at::empty({batch.size(), classes + 1}, at::kLong);
    int64_t rows = 0;
    segmenter_.run(*data_.val, batch, [&](int64_t index, const PreparedScene& scene) {
      const int64_t row = rows++;
      pixels[row].copy_(at::tensor(count_pixels(scene.labels, classes)));
      return [&, index, row, truth = scene.labels, said = at::empty_like(scene.labels)](
                 int64_t top, const at::Tensor& logits) {
        const at::Tensor labels = truth.narrow(0, top, logits.size(1)).to(device);
        const LossSums own = objective_.sums(logits.unsqueeze(0), labels.unsqueeze(0), false);
        all.cross_entropy.add_(own.cross_entropy);
        if (own.dice.defined()) all.dice[row].add_(own.dice[0]);
        if (take_strip(said, top, logits)) scores_->add(index, truth, said);
      };
    });
    return objective_.loss(all, pixels, pixels, false);
  }

  const Context* context_ = nullptr;
  SceneData data_;
  Segmenter segmenter_;
  Objective objective_;
  std::shared_ptr<PixelScores> scores_;
  int64_t predicted_ = 0;
};

}  // namespace
}  // namespace segment

void register_segment(Trainer& trainer) {
  trainer.register_task<segment::Segment>("segment");
  segment::register_models(trainer);
}

}  // namespace lockstep::trainer
