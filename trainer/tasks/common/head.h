#pragma once

#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/model.h>

namespace lockstep::trainer {

/// The tensors of a model that depend on its classes. Training replaces them if the starting
/// weights were made for other classes.
class Head {
 public:
  /// Goes by `Model::head`, in a model that was built for one class.
  static Head named_in(const Model& for_one);
  /// Goes by the shapes that differ between a model for one class and a model for two.
  static Head by_comparing(const Model& for_one, const Model& for_two);

  /// The number of classes that a file was made for. Its tensors must have the model's names.
  std::optional<int64_t> classes_in(const io::TensorFile& file) const;

  /// Makes such a file the model's weights. In training, the head keeps its initial values if the
  /// file's is absent or has another size, or if its `stored` classes are not the data's `names`.
  void load(Context& context, Model& model, io::TensorFile file, int64_t num_classes,
            const std::vector<std::string>& stored, const std::vector<std::string>& names) const;

 private:
  /// `Model::head`, if the head was found by that.
  std::string prefix_;
  std::vector<std::string> tensors_;
  /// Those of `tensors_` that have a row for each class.
  std::vector<std::string> with_rows_;
};

/// Whether both lists have names, and not the same ones.
bool are_other_classes(const std::vector<std::string>& stored,
                       const std::vector<std::string>& names);

/// The value that a tensor of the model starts with if no file supplies one.
io::StoredTensor initial_value(const Model& model, const std::string& name,
                               const at::Tensor& tensor);

}  // namespace lockstep::trainer
