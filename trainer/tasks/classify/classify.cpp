#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/classify/classifier.h>
#include <lockstep/trainer/tasks/classify/mix.h>
#include <lockstep/trainer/tasks/classify/models.h>
#include <lockstep/trainer/tasks/classify/predictions.h>
#include <lockstep/trainer/tasks/common/class_weights.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer {
namespace classify {
namespace {

void refuse_empty_shares(const Context& context, const Model& model, int64_t samples) {
  const Config& config = context.config();
  const int64_t batch = config.get<int64_t>("train.batch_size");
  const int64_t rest = config.get<bool>("train.drop_last") ? 0 : samples % batch;
  const int64_t smallest = rest > 0 ? rest : batch;
  if (model.takes_zero_rows || smallest >= context.group().size()) return;
  config.refuse(
      rest > 0 ? "train.drop_last" : "train.batch_size",
      fmt::format("a batch of {} leaves a rank without samples. It has to run the model anyway, "
                  "for BatchNorm's statistics, but this model fails on zero rows. Write flatten(1) "
                  "in place of view(rows, -1), or change this key.",
                  smallest));
}

class Classify final : public Task {
 public:
  void declare(Keys& keys) override {
    classifier_.declare(keys);
    data_.declare(keys);
    keys.add("train.label_smoothing", &label_smoothing_).at_least(0).below(1);
    keys.add("train.mixup", &mix_.mixup).at_least(0);
    keys.add("train.cutmix", &mix_.cutmix).at_least(0);
    class_weights_.declare(keys);
    keys.add("predict.details", &details_);
  }

  void setup(Context& context) override {
    context_ = &context;
    data_.open(context, classifier_.open_weights(context));
    classifier_.build(context, data_);
    model = classifier_.model().module;
    train = data_.train;
    if (train && mix_.is_on()) train = mixed_in_pairs(train, mix_);
    val = data_.val;
    const bool images = (train ? data_.train : data_.val)->sample_shape.size() > 1;
    if (mix_.cutmix > 0 && !images)
      context.config().refuse("train.cutmix",
                              "it cuts boxes out of images, and these samples are flat.");
    if (train) refuse_empty_shares(context, classifier_.model(), train->size());
    unit = images ? "images" : "samples";
    monitor = {"accuracy", true};
    if (classifier_.num_classes() <= 5) unreported.insert("top5");

    names_ = data_.classes;
    while (std::ssize(names_) < classifier_.num_classes())
      names_.push_back(std::to_string(names_.size()));
    if (val) metrics.push_back(confusion_ = std::make_shared<ConfusionMatrix>(data_.val, names_));
    if (train) class_weights_.resolve(context.config(), names_, [this] { return count_classes(); });
  }

  nn::Weights weights(Context& /*context*/) override { return classifier_.model().weights; }

  Loss loss(const data::Batch& batch, Step& step) override {
    if (step.training) return training_loss(batch);
    const at::Tensor& labels = batch["labels"];
    const at::Tensor logits = classifier_(*context_, batch["input"]);
    confusion_->predictions.add(batch.indices, logits);
    const at::Tensor top = std::get<1>(logits.topk(std::min<int64_t>(5, logits.size(1)), 1));
    step.means["accuracy"].add(logits.argmax(1) == labels, batch.size());
    step.means["top5"].add(top == labels.unsqueeze(1), batch.size());
    return {at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum), batch.size()};
  }

  void predict(const data::Batch& batch, const std::filesystem::path& /*folder*/) override {
    predictions_.add(batch.indices, classifier_(*context_, batch["input"]), details_);
  }

  std::string finish_predictions(const ProcessGroup& group,
                                 const std::filesystem::path& folder) override {
    const std::vector<Predictions::Sample> samples = predictions_.gather(group);
    const std::filesystem::path path = folder / "predictions.csv";
    group.on_rank_zero(
        [&] { io::write_file(path, predictions_table(samples, *data_.val, names_)); });
    std::string text = fmt::format("Wrote {} predictions to {}.", samples.size(), path.string());
    if (samples.size() != 1) return text;
    return fmt::format("{}: {} ({:.4f})\n{}", val->name_of(samples[0].index),
                       names_[samples[0].predicted], samples[0].probability, text);
  }

  void save(const ProcessGroup& group, const std::filesystem::path& folder,
            const io::Metadata& metadata) override {
    io::Metadata all = metadata;
    all["model"] = all["model.name"];
    if (!data_.classes.empty()) all["classes"] = json_of(data_.classes);
    Task::save(group, folder, all);
  }

  void checkpoint(Archive& archive) override {
    std::string classes = json_of(data_.classes);
    archive.field("classes", classes);
    if (classes == json_of(data_.classes)) return;
    context_->config().refuse(
        "data.train",
        "its classes are not those of the run that is being resumed. Use another output folder.");
  }

  std::string describe_data() const override {
    std::map<int64_t, std::array<int64_t, 2>> counts;
    for (const int side : {0, 1}) {
      const auto& dataset = side == 0 ? data_.train : data_.val;
      if (!dataset) continue;
      for (const int64_t label : dataset->labels) ++counts[label][side];
    }
    std::string text =
        fmt::format("{} classes\n{:>9} {:>9}  class\n", names_.size(), "train", "val");
    for (const auto& [label, count] : counts)
      text += fmt::format("{:9} {:9}  {}\n", count[0], count[1], names_[label]);
    return text;
  }

 private:
  std::vector<int64_t> count_classes() const {
    std::vector<int64_t> counts(names_.size());
    for (const int64_t label : data_.train->labels) ++counts[label];
    return counts;
  }

  Loss training_loss(const data::Batch& batch) {
    const at::Tensor logits = classifier_(*context_, batch["input"]);
    Loss loss{.count = batch.size()};
    if (!class_weights_.values().empty()) {
      // The labels are known on the host, so this needs no wait for a GPU.
      loss.weight = 0;
      for (const int64_t index : batch.indices)
        *loss.weight += class_weights_.values()[data_.train->labels[index]];
    }
    const auto against = [&](const std::string& labels, at::Reduction::Reduction reduction) {
      return at::cross_entropy_loss(logits, batch[labels], class_weights_.beside(logits), reduction,
                                    -100, label_smoothing_);
    };
    loss.sum = mix_.is_on() ? at::lerp(against("other_labels", at::Reduction::None),
                                       against("labels", at::Reduction::None), batch["own"])
                                  .sum()
                            : against("labels", at::Reduction::Sum);
    return loss;
  }

  const Context* context_ = nullptr;
  ClassData data_;
  Classifier classifier_;
  /// Of all classes. One that the data does not name goes by its number.
  std::vector<std::string> names_;

  double label_smoothing_ = 0;
  MixOptions mix_;
  ClassWeights class_weights_;

  std::shared_ptr<ConfusionMatrix> confusion_;
  bool details_ = false;
  Predictions predictions_;
};

}  // namespace
}  // namespace classify

void register_classify(Trainer& trainer) {
  trainer.register_task<classify::Classify>("classify");
  classify::register_models(trainer);
  classify::register_torchscript(trainer);
}

}  // namespace lockstep::trainer
