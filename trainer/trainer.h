#pragma once

#include <concepts>
#include <functional>
#include <map>

#include <torch/nn/module.h>

#include <lockstep/export.h>
#include <lockstep/version.h>

namespace lockstep {

/// What the data asks of a classifier.
struct ClassifierShape {
  /// Of one sample, such as {3, 224, 224}.
  std::vector<int64_t> input;
  int64_t num_classes = 0;
};

namespace trainer {
class Callback;
class ModelFactory;
class Task;
}  // namespace trainer

namespace detail {

struct Classifier {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> forward;
  std::string head;
};

template <class Part>
struct Registered {
  std::string name;
  std::function<std::shared_ptr<Part>()> make;
  std::string task = {};
};

struct Registry {
  std::vector<Registered<trainer::Task>> tasks;
  std::vector<Registered<trainer::ModelFactory>> models;
  std::vector<Registered<trainer::Callback>> callbacks;
};

}  // namespace detail

/// The `trainer` program, for a `main` of your own. Link with lockstep::trainer.
class LOCKSTEP_API Trainer {
 public:
  /// Makes `model.name: <name>` build a model with `make(ClassifierShape)`. That returns a module
  /// holder or a shared pointer, whose `forward` takes a batch to its logits. `head` starts the
  /// names of the tensors that may be replaced when weights were made for other classes, such as
  /// "fc.".
  template <class Make>
  Trainer& register_model(const std::string& name, Make make, const std::string& head = {}) {
    return add_classifier(name, [make, head](const ClassifierShape& shape) {
      auto model = make(shape);
      return detail::Classifier{model->shared_from_this(),
                                [model](const at::Tensor& x) mutable { return model->forward(x); },
                                head};
    });
  }

  /// The same for a model with config keys of its own, or for another task. In this function and
  /// the next two, `arguments` go to the constructor, and a name replaces one that is taken.
  template <std::derived_from<trainer::ModelFactory> Factory, class... Arguments>
  Trainer& register_model(const std::string& name, const std::string& task = "classify",
                          Arguments... arguments) {
    registry_.models.push_back(
        {name,
         [... arguments = std::move(arguments)] { return std::make_shared<Factory>(arguments...); },
         task});
    return *this;
  }

  /// Makes `task: <name>` run that task.
  template <std::derived_from<trainer::Task> OwnTask, class... Arguments>
  Trainer& register_task(const std::string& name, Arguments... arguments) {
    registry_.tasks.push_back({name, [... arguments = std::move(arguments)] {
                                 return std::make_shared<OwnTask>(arguments...);
                               }});
    return *this;
  }

  /// Adds a callback to every training run.
  template <std::derived_from<trainer::Callback> OwnCallback, class... Arguments>
  Trainer& register_callback(Arguments... arguments) {
    registry_.callbacks.push_back({"", [... arguments = std::move(arguments)] {
                                     return std::make_shared<OwnCallback>(arguments...);
                                   }});
    return *this;
  }

  /// Runs the command line, and returns the exit status.
  int main(int argc, const char* const* argv) const;

  /// For lockstep's own use.
  const detail::Registry& registry() const { return registry_; }

 private:
  Trainer& add_classifier(const std::string& name,
                          std::function<detail::Classifier(const ClassifierShape&)> make);

  detail::Registry registry_;
};

}  // namespace lockstep
