#pragma once

#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/leaves.h>
#include <lockstep/export.h>

namespace lockstep {

/// What `DataParallel` returns for a TorchScript module. It is the tensor if the script returns
/// one, and it has the accessors of an `IValue` in any case.
struct ScriptOutput : at::Tensor {
  explicit ScriptOutput(c10::IValue output)
      : at::Tensor(output.isTensor() ? output.toTensor() : at::Tensor()),
        value(std::move(output)) {}

  // NOLINTBEGIN(readability-identifier-naming): these are LibTorch's names
  at::Tensor toTensor() const { return value.toTensor(); }
  auto toTuple() const { return value.toTuple(); }
  auto toTensorVector() const { return value.toTensorVector(); }
  auto toGenericDict() const { return value.toGenericDict(); }
  // NOLINTEND(readability-identifier-naming)

  c10::IValue value;
};

namespace detail {

class SplitForward;

/// The part of `DataParallel` that does not depend on the model's type. It knows only tensors, so
/// another frontend needs only to take its values apart and to put them together again.
class LOCKSTEP_API DataParallelBase : public DistributedDataParallel {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Body = std::function<Leaves(const Tensors&)>;

  DataParallelBase(const ProcessGroup& group, const ModelView& model,
                   const DataParallelOptions& options, Site site);

  /// Collective. Calls `body` with this rank's rows of the inputs, and returns all rows of what
  /// that returns. It may call `body` again, and then ignores the result. If such a call leaves
  /// no trace in the model's members, it also does so for outputs that only may be wrong.
  Tensors run_on_rows(const Leaves& inputs, const Body& body, bool restores_members = false) const;

 private:
  std::shared_ptr<SplitForward> forward_;
};

/// A base class, so that the model outlives the attachment.
template <class Module>
struct Owns {
  std::shared_ptr<Module> model;
};

template <class Model>
auto share_module(Model&& model) {
  if constexpr (requires { model.ptr(); }) {
    return model.ptr();
  } else if constexpr (requires { model.use_count(); }) {
    return model;
  } else if constexpr (requires { model.get_method("forward"); }) {
    return std::make_shared<std::decay_t<Model>>(model);
  } else {
    static_assert(std::is_lvalue_reference_v<Model>, "the model must outlive its DataParallel");
    return std::shared_ptr<std::remove_reference_t<Model>>(&model, [](auto*) {});
  }
}

}  // namespace detail

/// Runs a loop that was written for one process on all ranks, with the same result.
///
///     lockstep::DataParallel parallel(group, model);
///     torch::cross_entropy_loss(parallel(batch.data), batch.target).backward();
///
/// Every rank passes the same batch, computes its own rows, and gets all rows of the outputs. So
/// the loader, the loss, the metrics and the optimizer stay as they are. If the ranks' batches or
/// losses differ, the job stops. Each call is collective, and so is backward.
///
/// The model is a module holder, a `shared_ptr`, a TorchScript module, or a module that outlives
/// this.
template <class Module>
class DataParallel : private detail::Owns<Module>, public detail::DataParallelBase {
  static constexpr bool kIsScript = requires(Module& script) { script.get_method("forward"); };

 public:
  /// Collective. Gives all ranks rank 0's parameters and buffers.
  template <class Model>
  DataParallel(const ProcessGroup& group, Model&& model, const DataParallelOptions& options = {},
               Site site = Site::current())
      : detail::Owns<Module>{detail::share_module(std::forward<Model>(model))},
        DataParallelBase(group, *this->model, options, site) {}

  Module& module() const { return *this->model; }

  /// The model's `forward`. Its arguments and its result may nest as for `to_device`. The batch
  /// size is that of the first tensor, and each tensor of that size is split.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    if constexpr (kIsScript) {
      return run("forward", std::forward<Arguments>(arguments)...);
    } else {
      return run([this](auto&... own) { return module().forward(own...); },
                 std::forward<Arguments>(arguments)...);
    }
  }
  ScriptOutput operator()(std::vector<c10::IValue> inputs) const
    requires kIsScript
  {
    return ScriptOutput(
        call([this](auto& own) { return module().forward(own); }, std::move(inputs)));
  }

  template <class... Arguments>
  auto forward(Arguments&&... arguments) const {
    return (*this)(std::forward<Arguments>(arguments)...);
  }

  /// The same for another method, which is a pointer to a member, a script's method by its name, or
  /// any function of the arguments.
  ///
  ///     parallel.run(&NetImpl::encode, images);
  ///     parallel.run([&](const torch::Tensor& x) { return model->encode(x, true); }, images);
  template <class Method, class... Arguments>
  auto run(const Method& method, Arguments&&... arguments) const {
    if constexpr (std::is_member_function_pointer_v<Method>) {
      return call(std::bind_front(method, &module()), std::forward<Arguments>(arguments)...);
    } else if constexpr (std::is_convertible_v<Method, std::string>) {
      const auto by_name = [&](auto&... own) { return module().get_method(method)({own...}); };
      return ScriptOutput(call(by_name, std::forward<Arguments>(arguments)...));
    } else {
      return call(method, std::forward<Arguments>(arguments)...);
    }
  }

 private:
  template <class Function, class... Arguments>
  auto call(Function function, Arguments&&... given) const {
    detail::Leaves inputs;
    std::tuple arguments{detail::Argument<Arguments&&>(given, inputs)...};
    const auto for_each_argument = [&](const auto& visit) {
      std::apply([&](auto&... each) { (visit(each), ...); }, arguments);
    };
    const auto with_rows = [&](auto&... each) {
      if constexpr (std::is_void_v<decltype(function(each.get()...))>) {
        function(each.get()...);
        return nullptr;
      } else {
        return function(each.get()...);
      }
    };
    std::optional<decltype(std::apply(with_rows, arguments))> result;
    const Tensors outputs = run_on_rows(inputs, [&](std::span<const at::Tensor> rows) {
      for_each_argument([&](auto& each) { each.take_rows(rows); });
      auto own = std::apply(with_rows, arguments);
      detail::Leaves leaves;
      detail::add_leaves</*kMaySkip=*/false>(own, leaves);
      for_each_argument([&](auto& each) { each.add_if_assigned(leaves); });
      if (!result) result.emplace(std::move(own));
      return leaves;
    });
    std::span<const at::Tensor> next = outputs;
    detail::replace_tensors(*result, next);
    for_each_argument([&](auto& each) { each.assign(next); });
    return std::move(*result);
  }
};

template <class Model>
DataParallel(const ProcessGroup&, Model&&, const DataParallelOptions& = {}, Site = {})
    -> DataParallel<typename decltype(detail::share_module(std::declval<Model>()))::element_type>;

}  // namespace lockstep
