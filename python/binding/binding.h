#pragma once

// The extension module lockstep._C. It holds no logic: each function converts its arguments, lets
// go of the GIL wherever it may wait, and calls the library.
#include <pybind11/stl.h>

#include <torch/csrc/utils/pybind.h>

#include <lockstep/comm/frontend.h>
#include <lockstep/lockstep.h>

namespace lockstep::python {

namespace py = pybind11;

using Tensors = std::vector<at::Tensor>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;
/// A destructor may wait for a thread that needs the GIL.
using FreedWithoutGil = py::release_gil_before_calling_cpp_dtor;

/// The innermost line of Python that is neither lockstep's nor PyTorch's. It needs the GIL.
Site users_site();

/// Calls `work` with that site, and without the GIL.
template <class Work>
auto at_users_site(const Work& work) {
  const Site site = users_site();
  const py::gil_scoped_release without_gil;
  return work(site);
}

/// A Python object that any thread may copy, call or drop, without holding the GIL.
class Shared {
 public:
  explicit Shared(py::object object)
      : object_(new py::object(std::move(object)), [](const py::object* held) {
          const py::gil_scoped_acquire gil;
          delete held;
        }) {}

  template <class Result = void, class... Arguments>
  Result call(Arguments&&... arguments) const {
    const py::gil_scoped_acquire gil;
    return (*object_)(std::forward<Arguments>(arguments)...).template cast<Result>();
  }
  /// The caller must hold the GIL.
  const py::object& object() const { return *object_; }

 private:
  std::shared_ptr<py::object> object_;
};

/// A `Scope` that Python can end.
struct OpenScope {
  Scope scope;
};

/// Calls `function` with a name, for a tensor or None. It is empty if `function` is None.
nn::Weights weights_from(const py::object& function);

detail::Wording wording_for_python();

void bind_process(py::module_& module);
void bind_model(py::module_& module);
void bind_parallel(py::module_& module);
void bind_training(py::module_& module);

}  // namespace lockstep::python
