#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/data/image_folder.h>
#include <lockstep/data/mix.h>
#include <lockstep/io/json.h>
#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/tasks/activations.h>
#include <lockstep/trainer/tasks/classifiers.h>
#include <lockstep/trainer/tasks/torchscript.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;
using data::Classified;

const Classified* classified(const std::unique_ptr<data::Dataset>& dataset) {
  return dynamic_cast<const Classified*>(dataset.get());
}

class Classify final : public Task {
 public:
  Classify(const Config& config, Command command, const detail::ClassifierFactories& registered)
      : config_(config),
        command_(command),
        is_scripted_(config.model.name == "torchscript" && !registered.contains("torchscript")) {
    open_weights();
    config.data.format == "image_folder" ? open_folders() : open_arrays();
    shape_.input = classified(train ? train : val)->sample_shape;
    if (train && val && classified(val)->sample_shape != shape_.input) {
      config.refuse("data.val", fmt::format("its samples are {}, but those of data.train are {}.",
                                            classified(val)->sample_shape, shape_.input));
    }
    if (config.train.cutmix > 0 && shape_.input.size() < 2) {
      config.refuse("train.cutmix", "it cuts boxes out of images, and these samples are flat.");
    }
    unit = shape_.input.size() > 1 ? "images" : "samples";
    is_scripted_ ? build_scripted() : build(registered);
  }

  at::Tensor loss_sum(const data::Batch& batch, uint64_t seed, Scores& scores) override {
    const bool training = model->is_training();
    data::Random random(seed);
    const double own = training
                           ? data::mix_with_reverse(
                                 batch.input, {config_.train.mixup, config_.train.cutmix}, random)
                           : 1;
    const at::Tensor logits = forward(batch.input).to(at::kFloat);
    if (!training) score(logits, batch, scores);
    if (command_ == Command::predict) return {};
    const auto against = [&](const at::Tensor& labels) {
      return at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum, -100,
                                    training ? config_.train.label_smoothing : 0);
    };
    return own == 1 ? against(batch.labels)
                    : own * against(batch.labels) + (1 - own) * against(batch.labels.flip(0));
  }

  void save(const ProcessGroup& group, const fs::path& folder, int64_t step) override {
    io::Metadata metadata{{"model", config_.model.name}, {"step", std::to_string(step)}};
    if (!classes_.empty()) metadata["classes"] = io::to_text(io::Json(classes_));
    save_weights(group, *model, folder / "model.safetensors", metadata);
  }

  void checkpoint_model(Archive& archive) override {
    const std::string now = io::to_text(io::Json(classes_));
    std::string then = now;
    archive.field("classes", then);
    if (then != now) {
      config_.refuse(
          "data.train",
          "its classes are not those of the run that is being resumed. Use another output folder.");
    }
    Task::checkpoint_model(archive);
  }

  std::optional<Outcomes> take_outcomes(const ProcessGroup& group) override {
    const at::Tensor rows = at::cat(group.all_gather(at::cat(std::exchange(said_, {})))).cpu();
    const Classified* const dataset = classified(val);
    Outcomes outcomes{.classes = classes_,
                      .name_of = [dataset](int64_t index) { return dataset->name_of(index); }};
    while (std::ssize(outcomes.classes) < shape_.num_classes) {
      outcomes.classes.push_back(std::to_string(outcomes.classes.size()));
    }
    for (int64_t row = 0; row < rows.size(0); ++row) {
      const double* const values = rows.data_ptr<double>() + (3 * row);
      const auto index = static_cast<int64_t>(values[0]);
      outcomes.samples.push_back(
          {index, dataset->labels[index], static_cast<int64_t>(values[1]), values[2]});
    }
    std::ranges::sort(outcomes.samples, {}, &Outcomes::Sample::index);
    return outcomes;
  }

  int64_t activation_bytes(int64_t rows, c10::Device device) override {
    const auto run = [&](int64_t samples, c10::Device on) {
      std::vector<int64_t> shape = shape_.input;
      shape.insert(shape.begin(), samples);
      const Autocast autocast(on, on.is_cpu() ? at::kFloat : dtype_named(config_.train.precision));
      return forward(at::zeros(shape, on));
    };
    return measure_activations(*model, weights, run, rows, device);
  }

  std::string describe_data() const override {
    std::map<int64_t, std::array<int64_t, 2>> counts;
    for (const int side : {0, 1}) {
      const Classified* const dataset = classified(side == 0 ? train : val);
      if (dataset == nullptr) continue;
      for (const int64_t label : dataset->labels) ++counts[label][side];
    }
    std::string text =
        fmt::format("{} classes\n{:>9} {:>9}  class\n", shape_.num_classes, "train", "val");
    for (const auto& [label, count] : counts) {
      text += fmt::format("{:9} {:9}  {}\n", count[0], count[1],
                          label < std::ssize(classes_) ? classes_[label] : std::to_string(label));
    }
    return text;
  }

 private:
  bool trains() const { return command_ == Command::train || command_ == Command::check; }

  at::Tensor forward(const at::Tensor& input) const {
    at::Tensor logits = forward_(input.to(dtype_named(config_.model.dtype)));
    if (logits.dim() == 2 && logits.size(1) == shape_.num_classes) return logits;
    config_.refuse("model.name", fmt::format("its forward gives {}, and not [batch, {}].",
                                             logits.sizes(), shape_.num_classes));
  }

  void score(const at::Tensor& logits, const data::Batch& batch, Scores& scores) {
    const auto [probability, predicted] = logits.softmax(1).max(1);
    const at::Tensor indices = at::tensor(batch.indices, at::kLong).to(logits.device());
    said_.push_back(at::stack(
        {indices.to(at::kDouble), predicted.to(at::kDouble), probability.to(at::kDouble)}, 1));
    if (command_ == Command::predict) return;
    const at::Tensor top = std::get<1>(logits.topk(std::min<int64_t>(5, logits.size(1)), 1));
    scores["accuracy"].add(predicted == batch.labels, batch.count);
    scores["top5"].add(top == batch.labels.unsqueeze(1), batch.count);
  }

  void open_weights() {
    const fs::path trained = config_.output / "model.safetensors";
    if (uses_trained(config_, command_, trained)) {
      file_ = io::open_weights(trained);
    } else if (is_scripted_) {
      return;
    } else if (!config_.model.weights.empty()) {
      file_ = io::open_weights(config_.model.weights,
                               {.key = config_.model.weights_key.value_or(""),
                                .prefix = config_.model.weights_prefix.value_or(""),
                                .ema = config_.model.weights_ema});
    } else if (!trains()) {
      config_.refuse(
          "model.weights",
          fmt::format("it is not set, and there is no {}. Train first, or name some weights.",
                      trained.string()));
    }
    if (!file_) return;
    notes.push_back("Weights from " + file_->path.string() + ".");
    weights_step = std::strtoll(file_->metadata["step"].c_str(), nullptr, 10);
    try {
      if (file_->metadata.contains("classes"))
        stored_classes_ = io::parse_json(file_->metadata["classes"]);
    } catch (const io::Json::exception&) {
      notes.emplace_back("Their metadata \"classes\" is not a list of names, and is not used.");
    }
  }

  data::Listing list(const fs::path& folder, bool by_class) {
    data::Listing listing = data::list_images(folder, by_class);
    if (listing.ignored > 0) {
      notes.push_back(fmt::format("Ignored {} hidden or stray entries in {}, such as {}.",
                                  listing.ignored, folder.string(), listing.first_ignored));
    }
    return listing;
  }

  void open_folders() {
    const Config::Data& settings = config_.data;
    const bool splits = settings.val.empty() && settings.val_fraction > 0;
    if (!trains()) classes_ = stored_classes_;
    std::optional<data::Listing> for_training;
    if (trains() || splits || (classes_.empty() && !settings.train.empty()))
      for_training = list(settings.train, true);
    std::optional<data::Listing> for_val;
    if (!settings.val.empty()) for_val = list(settings.val, command_ != Command::predict);
    if (splits) for_val = data::split_off(*for_training, settings.val_fraction, config_.seed);
    if (for_val && for_val->files.empty())
      config_.refuse("data.val_fraction", "it leaves no image for validation. Raise it.");
    if (classes_.empty()) classes_ = (for_training ? for_training : for_val)->folders;

    const auto size = static_cast<int>(settings.image_size);
    const auto augment =
        settings.augment == "basic" ? data::Augment::basic : data::Augment::imagenet;
    if (trains()) {
      train = data::open_images(std::move(*for_training), &classes_,
                                {size, settings.augment == "none" ? data::Augment::none : augment});
    }
    if (for_val)
      val = data::open_images(std::move(*for_val),
                              command_ == Command::predict ? nullptr : &classes_, {size});
  }

  void open_arrays() {
    const auto open = config_.data.format == "idx" ? data::open_idx : data::open_tensors;
    if (trains()) train = open(config_.data.train);
    if (!config_.data.val.empty()) val = open(config_.data.val);
  }

  int64_t classes_in_data() const {
    int64_t count = std::ssize(classes_);
    for (const Classified* dataset : {classified(train), classified(val)}) {
      if (dataset != nullptr && command_ != Command::predict)
        count = std::max(count, std::ranges::max(dataset->labels) + 1);
    }
    return count;
  }

  // The classes that the data has, those that the config asks for, or those that the weights give.
  void count_classes(const std::string& head) {
    int64_t in_data = classes_in_data();
    shape_.num_classes = config_.model.num_classes.value_or(in_data);
    if (!trains() && !config_.model.num_classes && file_->tensors.contains(head + "weight")) {
      const std::vector<int64_t>& shape = file_->at(head + "weight").shape;
      shape_.num_classes = shape.empty() ? 0 : shape[0];
      if (!classes_.empty() && shape_.num_classes != in_data && stored_classes_.empty()) {
        if (command_ == Command::eval) {
          config_.refuse(
              "data.val",
              fmt::format("the data has {} classes, but the weights have {}. Fine-tune them first.",
                          in_data, shape_.num_classes));
        }
        classes_.clear();
        in_data = 0;
      }
    }
    if (shape_.num_classes >= std::max<int64_t>(in_data, 1)) return;
    config_.refuse(
        "model.num_classes",
        fmt::format("the model has {} classes, but the data has {}. Set this to at least that.",
                    shape_.num_classes, in_data));
  }

  void build(const detail::ClassifierFactories& registered) {
    shape_.num_classes = 1;
    std::string head;
    if (file_) {
      // The names do not depend on the number of classes, which may itself come from the file.
      const detail::Classifier any = build_classifier(config_, shape_, registered);
      head = any.head;
      file_ = strip_prefix(*any.module, *file_);
      if (config_.model.name.find("vmamba") != std::string::npos)
        file_ = models::with_vmamba_names(*file_);
    }
    count_classes(head);
    detail::Classifier classifier = build_classifier(config_, shape_, registered);
    model = classifier.module;
    forward_ = std::move(classifier.forward);
    if (!registered.contains(config_.model.name))
      weights = nn::seeded_weights(*model, config_.seed);
    MatchedWeights matched;
    if (file_) matched = match_weights(*model, *file_, trains() ? classifier.head : "");
    if (!matched.replaced.empty()) {
      notes.push_back(fmt::format("The head is replaced, for {} classes: {}.", shape_.num_classes,
                                  fmt::join(matched.replaced, ", ")));
    }
    weights = either(matched.weights, weights);
  }

  void build_scripted() {
    const ScriptedClassifier script(config_, trains(), shape_.input);
    shape_.num_classes = script.num_classes();
    const int64_t needed = config_.model.num_classes.value_or(classes_in_data());
    if (command_ == Command::predict && stored_classes_.empty() && needed != shape_.num_classes) {
      classes_.clear();
    } else if (shape_.num_classes < std::max(needed, classes_in_data())) {
      config_.refuse(
          "model.weights",
          fmt::format("the script has {} classes, but the job needs {}. Give the model a "
                      "new head in Python, and script it again.",
                      shape_.num_classes, std::max(needed, classes_in_data())));
    }
    if (!script.note().empty()) notes.push_back(script.note());
    detail::Classifier classifier = script.classifier();
    model = classifier.module;
    forward_ = std::move(classifier.forward);
    weights = either(file_ ? match_weights(*model, *file_).weights : nullptr, nullptr);
  }

  const Config& config_;
  Command command_;
  bool is_scripted_;
  std::optional<io::TensorFile> file_;
  std::vector<std::string> stored_classes_;
  /// Empty for data whose classes are numbers.
  std::vector<std::string> classes_;
  ClassifierShape shape_;
  std::function<at::Tensor(const at::Tensor&)> forward_;
  /// Rows of a sample's index, its likeliest class and that one's probability.
  std::vector<at::Tensor> said_;
};

}  // namespace

std::unique_ptr<Task> make_classify_task(const Config& config, Command command,
                                         const detail::ClassifierFactories& registered) {
  return std::make_unique<Classify>(config, command, registered);
}

}  // namespace lockstep::trainer
