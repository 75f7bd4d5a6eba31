// The optimizer, the loader's position, and checkpoints.
#include "binding.h"

namespace lockstep::python {
namespace {

using detail::Indices;
using detail::LoaderPosition;
using torch::optim::AdamWOptions;

/// A group's rate, betas, eps, weight decay and amsgrad.
using Settings = std::tuple<double, std::tuple<double, double>, double, double, bool>;

void configure(AdamW& optimizer, const std::vector<Settings>& groups) {
  for (size_t index = 0; index < groups.size(); ++index) {
    const auto& [rate, betas, eps, decay, amsgrad] = groups[index];
    static_cast<AdamWOptions&>(optimizer.param_groups().at(index).options()) =
        AdamWOptions(rate).betas(betas).eps(eps).weight_decay(decay).amsgrad(amsgrad);
  }
}

void bind_optimizer(py::module_& module) {
  py::class_<AdamW>(module, "AdamW", FreedWithoutGil())
      .def(py::init([](DistributedDataParallel& model, const std::vector<Tensors>& groups,
                       std::optional<double> clip_norm) {
        return std::make_unique<AdamW>(
            model, std::vector<torch::optim::OptimizerParamGroup>(groups.begin(), groups.end()),
            AdamWOptions(), StepOptions{clip_norm});
      }))
      .def("add_param_group",
           [](AdamW& self, Tensors parameters) { self.add_param_group({std::move(parameters)}); })
      .def("configure", configure)
      .def(
          "step", [](AdamW& self) { self.step(); }, WithoutGil())
      .def("zero_grad", &AdamW::zero_grad, WithoutGil())
      .def_property_readonly("gradient_norm", &AdamW::gradient_norm)
      .def("gather_state",
           [](AdamW& self, const ProcessGroup& group, py::function put) {
             const Shared shared(std::move(put));
             const py::gil_scoped_release without_gil;
             self.gather_state(group, [&](const auto&... all) { shared.call(all...); });
           })
      .def("scatter_state", [](AdamW& self, py::function get) {
        const Shared shared(std::move(get));
        const py::gil_scoped_release without_gil;
        self.scatter_state([&](const auto&... all) {
          return shared.call<std::optional<at::Tensor>>(all...).value_or(at::Tensor());
        });
      });
}

struct PythonSampler {
  void reset() const { restart.call(); }
  std::optional<Indices> next(size_t batch_size) const { return take.call<Indices>(batch_size); }

  Shared restart, take;
};

std::unique_ptr<LoaderPosition> make_position(
    const ProcessGroup& group, size_t samples, size_t batch_size, bool shuffle, bool drop_last,
    size_t workers, const std::optional<std::pair<py::function, py::function>>& sampler,
    py::function read) {
  std::optional<detail::AnySampler> any;
  if (sampler) any.emplace(PythonSampler{Shared(sampler->first), Shared(sampler->second)});
  const Shared reader(std::move(read));
  return at_users_site([&](Site site) {
    return std::make_unique<LoaderPosition>(
        group, samples,
        torch::data::DataLoaderOptions(batch_size).drop_last(drop_last).workers(workers), shuffle,
        std::move(any), [&](const Indices& indices) { return reader.call<Tensors>(indices); },
        site);
  });
}

void bind_loader(py::module_& module) {
  py::class_<LoaderPosition>(module, "LoaderPosition", FreedWithoutGil())
      .def(py::init(&make_position))
      .def(
          "begin_epoch", [](LoaderPosition& self) { return OpenScope{self.begin_epoch()}; },
          WithoutGil())
      .def("next_request", &LoaderPosition::next_request, WithoutGil())
      .def("hand_out", &LoaderPosition::hand_out)
      .def("end_epoch", &LoaderPosition::end_epoch)
      .def_property_readonly("epoch", &LoaderPosition::epoch)
      .def("__len__", [](const LoaderPosition& self) { return self.plan().batches_per_epoch(); });
}

/// All that a script tracks, behind one function that takes an `Archive`.
struct ScriptState {
  void checkpoint(Archive& archive) const { transfer.call(&archive); }

  Shared transfer;
};

struct ScriptCheckpoints {
  ScriptCheckpoints(const ProcessGroup& group, const std::string& folder, int keep, Site site,
                    const Shared& transfer)
      : state{transfer}, checkpoints(group, folder, {keep}, site) {
    checkpoints.track("python", state);
  }

  ScriptState state;
  Checkpoints checkpoints;
};

void bind_checkpoints(py::module_& module) {
  py::class_<Archive>(module, "Archive")
      .def_property_readonly("loading", &Archive::loading)
      .def(
          "model",
          [](Archive& self, const std::string& name, std::shared_ptr<detail::Layer> model) {
            ModelView view(std::move(model));
            self.field(name, view);
          },
          WithoutGil())
      .def("optimizer", &Archive::field<AdamW>, WithoutGil())
      .def("loader", &Archive::field<LoaderPosition>, WithoutGil())
      .def("bytes", [](Archive& self, const std::string& name, std::string value) {
        self.field(name, value);
        return py::bytes(value);
      });

  using Self = ScriptCheckpoints;
  py::class_<Self>(module, "Checkpoints", FreedWithoutGil())
      .def(py::init([](const ProcessGroup& group, const std::string& folder, int keep,
                       py::function transfer) {
        const Shared shared(std::move(transfer));
        return at_users_site(
            [&](Site site) { return std::make_unique<Self>(group, folder, keep, site, shared); });
      }))
      .def("resume",
           [](Self& self) {
             return at_users_site([&](Site site) { return self.checkpoints.resume(site); });
           })
      .def("save",
           [](Self& self, int64_t step) {
             at_users_site([&](Site site) { self.checkpoints.save(step, site); });
           })
      .def("wait",
           [](Self& self) { at_users_site([&](Site site) { self.checkpoints.wait(site); }); });
}

}  // namespace

void bind_training(py::module_& module) {
  bind_optimizer(module);
  bind_loader(module);
  bind_checkpoints(module);
}

}  // namespace lockstep::python
