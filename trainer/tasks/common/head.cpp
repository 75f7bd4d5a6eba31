#include "head.h"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/weights.h>
#include <lockstep/io/json.h>

namespace lockstep::trainer {

Head Head::named_in(const Model& for_one) {
  Head head;
  head.prefix_ = for_one.head;
  for (const auto& item : for_one.module->named_parameters()) {
    const bool in_head = !for_one.head.empty() && item.key().starts_with(for_one.head);
    if (in_head && item.value().dim() > 0 && item.value().size(0) == 1)
      head.tensors_.push_back(item.key());
  }
  head.with_rows_ = head.tensors_;
  return head;
}

Head Head::by_comparing(const Model& for_one, const Model& for_two) {
  Head head;
  const auto of_two = for_two.module->named_parameters();
  for (const auto& item : for_one.module->named_parameters()) {
    const at::Tensor& other = of_two[item.key()];
    if (item.value().sizes() == other.sizes()) continue;
    head.tensors_.push_back(item.key());
    if (item.value().dim() > 0 && item.value().size(0) == 1 && other.size(0) == 2)
      head.with_rows_.push_back(item.key());
  }
  return head;
}

std::optional<int64_t> Head::classes_in(const io::TensorFile& file) const {
  for (const std::string& name : std::views::reverse(with_rows_)) {
    if (file.tensors.contains(name) && !file.at(name).shape.empty()) return file.at(name).shape[0];
  }
  return {};
}

void Head::load(Context& context, Model& model, io::TensorFile file, int64_t num_classes,
                const std::vector<std::string>& stored,
                const std::vector<std::string>& names) const {
  std::vector<std::string> replaced;
  if (context.trains()) {
    const bool other_names = are_other_classes(stored, names);
    const std::string listed = fmt::format("{:.200}", fmt::to_string(fmt::join(stored, ", ")));
    if (other_names && tensors_.empty()) {
      context.config().refuse(
          "model.weights",
          fmt::format("they were made for other classes ({}), and the model has no head that could "
                      "be replaced. Use the same classes, or for a classifier set Model::head in "
                      "its factory.",
                      listed));
    }
    if (other_names)
      context.note(fmt::format("The weights were made for other classes ({}).", listed));
    const auto parameters = model.module->named_parameters();
    for (const std::string& name : tensors_) {
      const bool fits =
          file.tensors.contains(name) && file.at(name).shape == parameters[name].sizes();
      // Under a prefix, `match_weights` tells another number of classes from another model.
      if (!other_names && (fits || !prefix_.empty())) continue;
      file.tensors[name] = initial_value(model, name, parameters[name]);
      replaced.push_back(name);
    }
  }
  const MatchedWeights matched =
      match_weights(*model.module, file, context.trains() ? prefix_ : "");
  replaced.insert(replaced.end(), matched.replaced.begin(), matched.replaced.end());
  if (!replaced.empty()) {
    context.note(fmt::format("The head is replaced, for {} classes: {}.", num_classes,
                             fmt::join(replaced, ", ")));
  }
  model.weights = [from_file = matched.weights, initial = model.weights](const std::string& name) {
    at::Tensor value = from_file(name);
    return value.defined() || !initial ? value : initial(name);
  };
}

// Stored names have been through JSON, which mends bytes that are not UTF-8.
bool are_other_classes(const std::vector<std::string>& stored,
                       const std::vector<std::string>& names) {
  return !stored.empty() && !names.empty() &&
         io::to_text(io::Json(stored)) != io::to_text(io::Json(names));
}

io::StoredTensor initial_value(const Model& model, const std::string& name,
                               const at::Tensor& tensor) {
  const auto read = [weights = model.weights, name, as_built = tensor.detach()](int64_t first,
                                                                                int64_t count) {
    const at::Tensor value = weights ? weights(name) : at::Tensor();
    return (value.defined() ? value : as_built.clone()).flatten().narrow(0, first, count);
  };
  return {tensor.scalar_type(), tensor.sizes().vec(), read};
}

}  // namespace lockstep::trainer
