#pragma once

#include <functional>
#include <map>

#include <torch/nn/module.h>

#include <lockstep/version.h>

namespace lockstep {

/// What the data asks of a classifier.
struct ClassifierShape {
  /// Of one sample, such as {3, 224, 224}.
  std::vector<int64_t> input;
  int64_t num_classes = 0;
};

namespace detail {

struct Classifier {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> forward;
  std::string head;
};

using ClassifierFactories =
    std::map<std::string, std::function<Classifier(const ClassifierShape&)>>;

}  // namespace detail

/// The `trainer` program, for a `main` of your own. Link with lockstep::trainer.
class Trainer {
 public:
  /// Makes `model.name: <name>` build a model with `make(ClassifierShape)`. That returns a module
  /// holder or a shared pointer, whose `forward` takes a batch to its logits. `head` starts the
  /// names of the tensors that may be replaced when weights were made for other classes, such as
  /// "fc.".
  template <class Make>
  Trainer& register_model(const std::string& name, Make make, const std::string& head = {}) {
    models_[name] = [make, head](const ClassifierShape& shape) {
      auto model = make(shape);
      return detail::Classifier{model->shared_from_this(),
                                [model](const at::Tensor& x) mutable { return model->forward(x); },
                                head};
    };
    return *this;
  }

  /// Runs the command line, and returns the exit status.
  int main(int argc, const char* const* argv) const;

 private:
  detail::ClassifierFactories models_;
};

}  // namespace lockstep
