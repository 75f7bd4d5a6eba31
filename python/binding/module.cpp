#include <torch/csrc/Exceptions.h>

#include "binding.h"

namespace lockstep::python {
namespace {

// The attribute tells the package's `sys.excepthook` whether another rank prints this error.
void raise_in_python(PyObject* type, const std::exception& error) {
  const std::string text = detail::reworded(error.what());
  const auto message = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  const py::object raised = py::handle(type)(message);
  if (const auto prints = detail::prints_shared_error(error))
    raised.attr("_lockstep_prints_here") = *prints;
  PyErr_SetObject(type, raised.ptr());
}

void translate(std::exception_ptr thrown) {  // NOLINT(*-value-param): pybind11 asks for this type
  try {
    std::rethrow_exception(thrown);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::invalid_argument& error) {
    raise_in_python(PyExc_ValueError, error);
  } catch (const std::runtime_error& error) {
    raise_in_python(PyExc_RuntimeError, error);
  } catch (...) {
    torch::translate_exception_to_python(thrown);
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(translate);
  detail::set_wording(wording_for_python());
  module.def("reworded", detail::reworded);
  bind_process(module);
  bind_model(module);
  bind_parallel(module);
  bind_training(module);
}

}  // namespace lockstep::python
