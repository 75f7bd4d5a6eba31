// The two ways to attach a model, and backward.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/autograd.h>

#include "binding.h"

namespace lockstep::python {
namespace {

using detail::DataParallelBase;
using detail::Layer;
using detail::Leaves;
using MaybeTensors = std::vector<std::optional<at::Tensor>>;

template <class Parallel>
std::shared_ptr<Parallel> attach(const ProcessGroup& group, std::shared_ptr<Layer> model,
                                 DataParallelOptions options, const py::object& weights) {
  options.weights = weights_from(weights);
  return at_users_site([&](Site site) {
    return std::make_shared<Parallel>(group, ModelView(std::move(model)), options, site);
  });
}

// Python's own entry point goes straight to Python's engine, and so past lockstep's.
Tensors run_backward(const Tensors& roots, const MaybeTensors& of_roots, bool keep_graph,
                     bool create_graph, const Tensors& inputs, bool allow_unused, bool accumulate) {
  Tensors gradients;
  for (const auto& each : of_roots) gradients.push_back(each.value_or(at::Tensor()));
  torch::PyWarningHandler warnings;
  try {
    const py::gil_scoped_release without_gil;
    if (!accumulate)
      return torch::autograd::grad(roots, inputs, gradients, keep_graph, create_graph,
                                   allow_unused);
    torch::autograd::backward(roots, gradients, keep_graph, create_graph, inputs);
    return {};
  } catch (...) {
    warnings.set_in_exception();
    throw;
  }
}

}  // namespace

void bind_parallel(py::module_& module) {
  py::enum_<Sharding>(module, "Sharding")
      .value("none", Sharding::none)
      .value("optimizer", Sharding::optimizer)
      .value("full", Sharding::full);
  py::enum_<Scalars>(module, "Scalars")
      .value("same", Scalars::same)
      .value("mean", Scalars::mean)
      .value("sum", Scalars::sum);

  using Options = DataParallelOptions;
  py::class_<Options>(module, "Options")
      .def(py::init())
      .def_readwrite("sharding", &Options::sharding)
      .def_readwrite("bucket_bytes", &Options::bucket_bytes)
      .def_readwrite("compression", &Options::compression)
      .def_readwrite("broadcast_buffers", &Options::broadcast_buffers)
      .def_readwrite("sync_batch_norm", &Options::sync_batch_norm)
      .def_readwrite("dim", &Options::dim)
      .def_readwrite("scalars", &Options::scalars);

  using Ddp = DistributedDataParallel;
  py::class_<Ddp, std::shared_ptr<Ddp>>(module, "DistributedDataParallel", FreedWithoutGil())
      .def(py::init(&attach<Ddp>))
      .def("backward_mean",
           [](Ddp& self, const std::optional<at::Tensor>& loss, double weight, bool retain_graph) {
             return at_users_site([&](Site site) {
               return self.backward_mean(loss.value_or(at::Tensor()), weight, retain_graph, site);
             });
           })
      .def("no_sync", [](Ddp& self) { return OpenScope{self.no_sync()}; })
      .def("check_replicas", &Ddp::check_replicas, WithoutGil());

  py::class_<DataParallelBase, Ddp, std::shared_ptr<DataParallelBase>>(module, "DataParallel",
                                                                       FreedWithoutGil())
      .def(py::init(&attach<DataParallelBase>))
      .def("run_on_rows", [](const DataParallelBase& self, Tensors tensors,
                             std::vector<double> numbers, std::vector<int64_t> lengths_of_lists,
                             py::function body) {
        const Shared shared(std::move(body));
        const py::gil_scoped_release without_gil;
        const Leaves inputs{std::move(tensors), std::move(numbers), std::move(lengths_of_lists)};
        using Parts = std::tuple<Tensors, std::vector<double>, std::vector<int64_t>>;
        const auto run = [&](const Tensors& rows) {
          return std::make_from_tuple<Leaves>(shared.call<Parts>(rows));
        };
        return self.run_on_rows(inputs, run, /*restores_members=*/true);
      });

  module.def("run_backward", run_backward);
}

}  // namespace lockstep::python
