#include "classifier.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/weights.h>
#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/tasks/common/stored_classes.h>

namespace lockstep::trainer::classify {
namespace {

int64_t classes_in(const Context& context, const ClassData& data) {
  int64_t count = std::ssize(data.classes);
  for (const auto& dataset : {data.train, data.val}) {
    if (dataset && context.command() != Command::predict)
      count = std::max(count, std::ranges::max(dataset->labels) + 1);
  }
  return count;
}

}  // namespace

void Classifier::declare(Keys& keys) {
  keys.add("model.num_classes", &configured_classes_).at_least(1).at_most(1e6).fixed();
  graphs_.declare(keys);
}

std::vector<std::string> Classifier::open_weights(Context& context) {
  if (!context.model_factory().reads_weights()) {
    file_ = context.open_weights();
  } else if (const auto trained = context.trained_weights("model.safetensors")) {
    file_ = io::open_weights(*trained);
  }
  if (file_) stored_classes_ = stored_classes(context, file_->metadata);
  return stored_classes_;
}

// Names do not depend on the number of classes, which may itself come from the file. So they are
// taken from a model of one class.
void Classifier::adapt_file(Context& context) {
  const Model any = context.model_factory().build(context, {shape_.input, 1});
  const auto parameters = any.module->named_parameters();
  const auto names_found = [&](const io::TensorFile& file) {
    return std::ranges::count_if(
        parameters, [&](const auto& item) { return file.tensors.contains(item.key()); });
  };
  file_ = strip_prefix(*any.module, *file_);
  // Any model that is made of VMamba's parts may get a file with their older spellings.
  if (io::TensorFile respelled = models::with_vmamba_names(*file_);
      names_found(respelled) > names_found(*file_))
    file_ = std::move(respelled);
  if (any.rename) file_ = any.rename(std::move(*file_));
  head_ = Head::named_in(any);
}

// The classes that the data has, those that the config asks for, or those that the model comes
// with.
void Classifier::count_classes(const Context& context, ClassData& data,
                               std::optional<int64_t> of_model) {
  int64_t in_data = classes_in(context, data);
  shape_.num_classes = of_model.value_or(configured_classes_.value_or(in_data));
  if (!context.trains() && !data.classes.empty() && stored_classes_.empty() &&
      !configured_classes_ && shape_.num_classes != in_data) {
    if (context.command() == Command::eval && !context.model_factory().reads_weights()) {
      context.config().refuse(
          "data.val",
          fmt::format("the data has {} classes, but the weights have {}. Fine-tune them first.",
                      in_data, shape_.num_classes));
    }
    if (context.command() == Command::predict) {
      data.classes.clear();
      in_data = 0;
    }
  }
  const int64_t needed = std::max({in_data, configured_classes_.value_or(1), int64_t{1}});
  if (shape_.num_classes >= needed) return;
  if (context.model_factory().reads_weights()) {
    context.config().refuse(
        "model.weights",
        fmt::format("the script has {} classes, but the job needs {}. Give the model a "
                    "new head in Python, and script it again.",
                    shape_.num_classes, needed));
  }
  context.config().refuse(
      "model.num_classes",
      fmt::format("the model has {} classes, but the data has {}. Set this to at least that.",
                  shape_.num_classes, in_data));
}

void Classifier::build(Context& context, ClassData& data) {
  ModelFactory& factory = context.model_factory();
  shape_.input = (data.train ? data.train : data.val)->sample_shape;
  if (!factory.reads_weights()) {
    if (file_) adapt_file(context);
    const bool goes_by_file = file_ && !context.trains() && !configured_classes_;
    count_classes(context, data, goes_by_file ? head_.classes_in(*file_) : std::nullopt);
  }
  torch::manual_seed(context.seed());
  model_ = factory.build(context, shape_);
  if (model_.num_classes || factory.reads_weights())
    count_classes(context, data, model_.num_classes);
  if (file_) head_.load(context, model_, *file_, shape_.num_classes, stored_classes_, data.classes);
  graphs_.apply(context, model_);
}

at::Tensor Classifier::operator()(const Context& context, const at::Tensor& input) const {
  const at::Tensor logits = model_.forward(input.to(context.dtype()));
  if (logits.dim() == 2 && logits.size(1) == shape_.num_classes) return logits.to(at::kFloat);
  context.config().refuse("model.name", fmt::format("its forward gives {}, and not [batch, {}].",
                                                    logits.sizes(), shape_.num_classes));
}

}  // namespace lockstep::trainer::classify
