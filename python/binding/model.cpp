// The adapter that shows Python's modules to the library, and the functions on their weights.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/module.h>

#include "binding.h"

namespace lockstep::python {
namespace {

using detail::Layer;
using detail::NamedTensors;

/// The library reads a model from any thread, and often. So this keeps a copy of the module's
/// tensors, which `refresh` brings up to date while Python holds the GIL anyway.
class PythonLayer final : public Layer, private nn::Block {
 public:
  PythonLayer(const py::object& module, Children children, bool is_block, bool is_batch_norm,
              bool scales_grad_by_freq)
      : module_(module),
        own_parameters_(module.attr("_parameters")),
        own_buffers_(module.attr("_buffers")),
        own_modules_(module.attr("_modules")),
        type_(py::str(py::type::of(module).attr("__name__"))),
        children_(std::move(children)),
        is_block_(is_block),
        is_batch_norm_(is_batch_norm),
        scales_grad_by_freq_(scales_grad_by_freq) {
    read(own_parameters_, parameters_);
    read(own_buffers_, buffers_);
    shapes_ = describe_parameters();
    modules_ = list_modules();
  }

  std::string type() const override { return type_; }
  Children children() const override { return children_; }
  NamedTensors parameters() const override { return parameters_; }
  NamedTensors buffers() const override { return buffers_; }
  std::shared_ptr<void> keep_alive() const override { return nullptr; }
  nn::Block* block() const override { return is_block_ ? const_cast<PythonLayer*>(this) : nullptr; }
  bool is_batch_norm() const override { return is_batch_norm_; }
  bool scales_grad_by_freq() const override { return scales_grad_by_freq_; }

  bool is_training() const override {
    const py::gil_scoped_acquire gil;
    return py::bool_(module_.object().attr("training"));
  }
  void train(bool on) override {
    const py::gil_scoped_acquire gil;
    module_.object().attr("train")(on);
  }

  /// Returns whether the model is still as it was made: with the same modules, the same parameters
  /// in the same shapes and places, and the same statistics in its BatchNorm layers.
  bool refresh() {
    const bool has_new_buffers = read(own_buffers_, buffers_);
    is_outdated_ |= read(own_parameters_, parameters_) || (has_new_buffers && is_batch_norm_) ||
                    describe_parameters() != shapes_ || list_modules() != modules_;
    bool is_current = !is_outdated_;
    for (const auto& [name, child] : children_) {
      if (auto* const layer = dynamic_cast<PythonLayer*>(child.get()))
        is_current &= layer->refresh();
    }
    return is_current;
  }

  /// Runs the block's forward, which returns its output tensors.
  Tensors run_block(const py::function& forward) const {
    const Shared shared(forward);
    const py::gil_scoped_release without_gil;
    return run({}, BodyWithOutputs([&](const Tensors&) { return shared.call<Tensors>(); }));
  }

 private:
  // Returns whether the tensors have changed.
  static bool read(const Shared& table, NamedTensors& tensors) {
    const auto entries = py::reinterpret_borrow<py::dict>(table.object());
    size_t count = 0;
    bool is_same = true;
    for (const auto [name, value] : entries) {
      if (value.is_none()) continue;
      is_same &= count < tensors.size() &&
                 tensors[count++].second.is_same(THPVariable_Unpack(value.ptr()));
    }
    if (is_same && count == tensors.size()) return false;
    tensors.clear();
    for (const auto [name, value] : entries) {
      if (!value.is_none()) tensors.emplace_back(py::str(name), value.cast<at::Tensor>());
    }
    return true;
  }

  using Shapes = c10::SmallVector<std::tuple<int64_t, at::ScalarType, c10::Device>, 4>;
  Shapes describe_parameters() const {
    Shapes shapes;
    for (const auto& [name, tensor] : parameters_)
      shapes.emplace_back(tensor.numel(), tensor.scalar_type(), tensor.device());
    return shapes;
  }

  using Modules = c10::SmallVector<const void*, 8>;
  Modules list_modules() const {
    Modules modules;
    for (const auto [name, child] : py::reinterpret_borrow<py::dict>(own_modules_.object()))
      modules.push_back(child.ptr());
    return modules;
  }

  Shared module_, own_parameters_, own_buffers_, own_modules_;
  std::string type_;
  Children children_;
  bool is_block_, is_batch_norm_, scales_grad_by_freq_;
  NamedTensors parameters_, buffers_;
  Shapes shapes_;
  Modules modules_;
  bool is_outdated_ = false;
};

}  // namespace

nn::Weights weights_from(const py::object& function) {
  if (function.is_none()) return {};
  return [shared = Shared(function)](const std::string& name) {
    return shared.call<std::optional<at::Tensor>>(name).value_or(at::Tensor());
  };
}

void bind_model(py::module_& module) {
  py::class_<Layer, std::shared_ptr<Layer>>(module, "Layer")
      .def("refresh", [](const Layer&) { return true; })
      .def_static("of_script", [](const torch::jit::Module& script) {
        return ModelView(script).layers()[0].layer;
      });
  py::class_<PythonLayer, Layer, std::shared_ptr<PythonLayer>>(module, "PythonLayer")
      .def(py::init<const py::object&, Layer::Children, bool, bool, bool>(), py::arg("module"),
           py::arg("children"), py::arg("is_block"), py::arg("is_batch_norm"),
           py::arg("scales_grad_by_freq"))
      .def("refresh", &PythonLayer::refresh)
      .def("run_block", &PythonLayer::run_block);

  module.def("synchronize_batch_norm", [](const ProcessGroup& group, std::shared_ptr<Layer> model) {
    synchronize_batch_norm(group, ModelView(std::move(model)));
  });
  module.def("is_synchronized_now", detail::is_synchronized_now);

  module.def("is_sliced", detail::is_sliced, WithoutGil());
  module.def("write_slice", detail::write_slice, WithoutGil());
  module.def("whole_parameter", whole_parameter, WithoutGil());
  module.def("save_weights",
             [](const ProcessGroup& group, const std::map<std::string, at::Tensor>& tensors,
                const std::string& path) {
               at_users_site([&](Site site) { save_weights(group, tensors, path, {}, {}, site); });
             });
  py::class_<io::StoredTensor>(module, "StoredTensor")
      .def("read", &io::StoredTensor::read, WithoutGil());
  module.def(
      "open_weights", [](const std::string& path) { return io::open_weights(path).tensors; },
      WithoutGil());
}

}  // namespace lockstep::python
