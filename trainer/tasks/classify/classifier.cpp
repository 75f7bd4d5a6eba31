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
  for (const auto& item : parameters) {
    const bool in_head = !any.head.empty() && item.key().starts_with(any.head);
    if (in_head && item.value().dim() > 0 && item.value().size(0) == 1)
      by_class_.push_back(item.key());
  }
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
    std::optional<int64_t> in_file;
    if (!context.trains() && !configured_classes_ && !by_class_.empty() &&
        file_->tensors.contains(by_class_.back())) {
      const std::vector<int64_t>& shape = file_->at(by_class_.back()).shape;
      in_file = shape.empty() ? 0 : shape[0];
    }
    count_classes(context, data, in_file);
  }
  torch::manual_seed(context.seed());
  model_ = factory.build(context, shape_);
  if (model_.num_classes || factory.reads_weights())
    count_classes(context, data, model_.num_classes);
  if (file_) match_file(context, data);
  graphs_.apply(context, model_);
}

void Classifier::match_file(Context& context, const ClassData& data) {
  const bool other_names = context.trains() && !stored_classes_.empty() && !data.classes.empty() &&
                           json_of(stored_classes_) != json_of(data.classes);
  if (other_names) {
    const std::string names =
        fmt::format("{:.200}", fmt::to_string(fmt::join(stored_classes_, ", ")));
    if (by_class_.empty()) {
      context.config().refuse(
          "model.weights",
          fmt::format("they were made for other classes ({}), and the model names no head that "
                      "could be replaced. Set Model::head in its factory.",
                      names));
    }
    context.note(fmt::format("The weights were made for other classes ({}).", names));
    for (const std::string& name : by_class_) file_->tensors.erase(name);
  }
  const MatchedWeights matched =
      match_weights(*model_.module, *file_, context.trains() ? model_.head : "");
  if (!matched.replaced.empty()) {
    context.note(fmt::format("The head is replaced, for {} classes: {}.", shape_.num_classes,
                             fmt::join(matched.replaced, ", ")));
  }
  model_.weights = [stored = matched.weights, initial = model_.weights](const std::string& name) {
    at::Tensor value = stored(name);
    return value.defined() || !initial ? value : initial(name);
  };
}

at::Tensor Classifier::operator()(const Context& context, const at::Tensor& input) const {
  const at::Tensor logits = model_.forward(input.to(context.dtype()));
  if (logits.dim() == 2 && logits.size(1) == shape_.num_classes) return logits.to(at::kFloat);
  context.config().refuse("model.name", fmt::format("its forward gives {}, and not [batch, {}].",
                                                    logits.sizes(), shape_.num_classes));
}

}  // namespace lockstep::trainer::classify
