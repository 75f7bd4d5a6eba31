#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/operators.h>
#include <lockstep/core/cuda_graphs.h>
#include <lockstep/core/tensors/random_state.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/core/transform/capture.h>
#include <lockstep/nn/row_seeds.h>

namespace lockstep {
namespace {

using torch::autograd::variable_list;

[[noreturn]] void refuse_graph(std::string_view cause) {
  throw std::invalid_argument(
      fmt::format("this forward cannot be a CUDA graph, since {}. Run it without one.", cause));
}

// Unlike `data_ptr`, this does not throw for a parameter that is sharded.
int64_t address_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return 0;
  const void* const data =
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return reinterpret_cast<intptr_t>(data) + tensor.storage_offset();
}

variable_list tensors_in(const detail::NamedTensors& named) {
  const auto values = std::views::values(named);
  return {values.begin(), values.end()};
}

/// The two graphs, and the tensors that they read and write. No caller gets to see those, since the
/// next replay overwrites them.
struct Graphs {
  Graphs(const variable_list& given, const variable_list& parameters, c10::Device device,
         const nn::Block::Body& body) {
    for (const at::Tensor& input : given)
      inputs.push_back(input.detach().clone().requires_grad_(input.requires_grad()));
    variable_list leaves = inputs;
    leaves.insert(leaves.end(), parameters.begin(), parameters.end());
    const Scope uncached = detail::without_autocast_cache();
    if (draws.seeds.defined()) draws.seeds = draws.seeds.clone();
    const auto record_forward = [&] {
      const nn::RowSeeds seeds(draws);
      output = body(inputs);
      draws.count = nn::detail::current_draws().count;
      of_output = at::empty_like(output);
    };
    const auto record_backward = [&] {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      auto found = detail::gradients_of_all_leaves(output, of_output, leaves);
      if (!found)
        refuse_graph("it uses a trainable tensor that is neither an input nor in the model");
      gradients = std::move(*found);
      output = output.detach();
      // With the strides of their leaves, many gradients can be copied in one launch.
      for (size_t index = 0; index < leaves.size(); ++index) {
        at::Tensor& gradient = gradients[index];
        if (gradient.defined() && gradient.strides() != leaves[index].strides())
          gradient = at::empty_like(leaves[index]).copy_(gradient);
      }
    };
    const Scope own_nodes = detail::with_new_accumulators(parameters);
    replays = detail::capture(device, {record_forward, record_backward});
  }

  variable_list inputs;
  /// The rows' seeds are one more input. Their count of draws is the one that forward ends with.
  nn::detail::Draws draws = nn::detail::current_draws();
  at::Tensor output;
  at::Tensor of_output;
  /// Of the inputs, and then of the parameters.
  variable_list gradients;
  std::vector<detail::Launches> replays;
};

// A replay of forward leaves its activations in the graphs' memory, so its node holds the graphs
// until its backward.
struct CudaGraph : torch::autograd::Function<CudaGraph> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList leaves,
                            const std::shared_ptr<Graphs>& graphs) {
    for (size_t index = 0; index < graphs->inputs.size(); ++index)
      graphs->inputs[index].copy_(leaves[index]);
    if (nn::detail::Draws& draws = nn::detail::current_draws(); draws.seeds.defined()) {
      graphs->draws.seeds.copy_(draws.seeds);
      draws.count = graphs->draws.count;
    }
    graphs->replays[0]();
    // Autograd then refuses a backward after a parameter has changed, as it would without a graph.
    context->save_for_backward(leaves.slice(graphs->inputs.size()).vec());
    detail::Saved<std::shared_ptr<Graphs>>::put(context, graphs);
    return graphs->output.clone();
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& of_output) {
    if (detail::backward_keeps_graph() || at::GradMode::is_enabled())
      refuse_graph("its backward was given retain_graph or create_graph");
    context->get_saved_variables();
    const auto graphs = std::exchange(detail::Saved<std::shared_ptr<Graphs>>::get(context), {});
    if (!graphs) refuse_graph("its backward was run twice");
    graphs->of_output.copy_(of_output[0]);
    graphs->replays[1]();
    variable_list gradients;
    detail::Copies copies;
    for (const at::Tensor& each : graphs->gradients)
      gradients.push_back(each.defined() ? copies.add(at::empty_like(each), each) : each);
    copies.run();
    gradients.emplace_back();
    return gradients;
  }
};

/// Watches a forward for what it does on the host, which a replay would leave out.
class HostEffects {
 public:
  HostEffects(const ProcessGroup& group, const ModelView& model) : group_(group), model_(model) {
    for (const auto& [name, buffer] : model.buffers()) buffers_.push_back(buffer.variable_data());
  }

  void refuse_any() const {
    if (collectives() != collectives_)
      refuse_graph(
          "it takes part in a collective, as full sharding and sync_batch_norm make it do");
    if (random_.has_advanced()) refuse_graph("it draws random numbers on the CPU");
    if (uploads_) refuse_graph("it copies a tensor from the CPU to the GPU");
    for (const auto& entry : model_.layers()) entry.layer->refresh_buffers();
    if (!std::ranges::equal(tensors_in(model_.buffers()), buffers_, {}, address_of, address_of))
      refuse_graph("it replaces a buffer, where it could write to it in place");
  }

 private:
  uint64_t collectives() const {
    return group_.communicator().channel().progress().status({}).sequence;
  }

  const ProcessGroup& group_;
  const ModelView& model_;
  uint64_t collectives_ = collectives();
  detail::RandomState random_{at::kCPU};
  /// These keep the memory, so that a new buffer cannot lie in the old one's place.
  variable_list buffers_;
  bool uploads_ = false;
  Scope observer_ = detail::observe_casts([this](const at::Tensor& from, const at::Tensor& to) {
    uploads_ |= from.is_cpu() && to.is_cuda();
  });
};

class GraphedCallable {
 public:
  GraphedCallable(ProcessGroup group, ModelView model, nn::Block::Body forward)
      : group_(std::move(group)), model_(std::move(model)), forward_(std::move(forward)) {}

  at::Tensor operator()(const variable_list& inputs) {
    const auto is_on_gpu = [&](const at::Tensor& x) { return x.defined() && x.is_cuda(); };
    if (group_.device().is_cpu()) return forward_(inputs);
    if (!at::GradMode::is_enabled()) {
      start_over({});
      return forward_(inputs);
    }
    if (!std::ranges::all_of(inputs, is_on_gpu)) refuse_graph("an input is not on the GPU");
    if (!graphs_) {
      layers_ = model_.layers();
      parameters_ = tensors_in(nn::detail::without_ties(model_.parameters()));
      buffers_ = tensors_in(model_.buffers());
    }
    nn::detail::current_draws().move_to(group_.device());
    std::vector<int64_t> signature = signature_of(inputs);
    // A forward whose backward is still to come holds the graphs too.
    if (signature != signature_ || graphs_.use_count() > 1) start_over(std::move(signature));
    ++calls_alike_;
    if (!graphs_) {
      if (calls_alike_ <= warm_up_ || !*has_run_backward_) return warm_up(inputs);
      capture(inputs);
    }
    variable_list leaves = inputs;
    leaves.insert(leaves.end(), parameters_.begin(), parameters_.end());
    return CudaGraph::apply(at::TensorList(leaves), graphs_);
  }

 private:
  // Lists all that must be as it was at the capture for a replay to be right.
  std::vector<int64_t> signature_of(const variable_list& inputs) const {
    std::vector<int64_t> all{static_cast<int64_t>(detail::autocast_dtype(at::kCUDA))};
    if (const nn::detail::Draws& draws = nn::detail::current_draws(); draws.seeds.defined())
      all.insert(all.end(), {draws.seeds.numel(), draws.count});
    for (const at::Tensor& input : inputs) {
      all.insert(all.end(),
                 {static_cast<int64_t>(input.scalar_type()), input.requires_grad(), input.dim()});
      all.insert(all.end(), input.sizes().begin(), input.sizes().end());
      all.insert(all.end(), input.strides().begin(), input.strides().end());
    }
    for (const auto& entry : layers_) all.push_back(entry.layer->is_training());
    for (const variable_list* list : {&parameters_, &buffers_}) {
      for (const at::Tensor& each : *list)
        all.insert(all.end(), {address_of(each), each.requires_grad()});
    }
    return all;
  }

  // The graphs' memory serves nothing else, so it is given back before a call that cannot use them.
  void start_over(std::vector<int64_t> signature) {
    if (graphs_) {
      // A capture takes as long as a few steps. If the last one did not pay, the next waits longer.
      constexpr int64_t kReplaysThatPay = 16;
      if (calls_alike_ < warm_up_ + kReplaysThatPay) warm_up_ *= 2;
      graphs_.reset();
      empty_cache();
    }
    signature_ = std::move(signature);
    calls_alike_ = 0;
    has_run_backward_ = std::make_shared<bool>();
  }

  // The allocator does not know the stream on which a replay may still be running.
  void empty_cache() const {
    at::accelerator::synchronizeDevice(group_.device().index());
    at::accelerator::emptyCache();
  }

  // These calls tune cuDNN and check the kernels, for which a capture could not wait.
  at::Tensor warm_up(const variable_list& inputs) {
    HostEffects effects(group_, model_);
    const auto note_backward = [flag = has_run_backward_] { *flag = true; };
    at::Tensor output = detail::before_backward_of([&] { return variable_list{forward_(inputs)}; },
                                                   note_backward)[0];
    if (output.defined() && output.requires_grad() && output.numel() > 0) {
      effects.refuse_any();
    } else {
      has_run_backward_ = std::make_shared<bool>();  // An unchecked forward must not be captured.
    }
    return output;
  }

  void capture(const variable_list& inputs) {
    // The graphs cannot use what the calls before them have left in the allocator's cache.
    empty_cache();
    try {
      graphs_ = std::make_shared<Graphs>(inputs, parameters_, group_.device(), forward_);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      const std::string_view text = error.what_without_backtrace();
      refuse_graph(fmt::format("it does what a capture forbids, such as waiting for the GPU ({})",
                               text.substr(0, text.find('\n'))));
    }
  }

  ProcessGroup group_;
  ModelView model_;
  nn::Block::Body forward_;
  std::vector<ModelView::Entry> layers_;
  variable_list parameters_;
  variable_list buffers_;

  std::vector<int64_t> signature_;
  int64_t calls_alike_ = 0;
  int64_t warm_up_ = 2;
  std::shared_ptr<bool> has_run_backward_;
  std::shared_ptr<Graphs> graphs_;
};

}  // namespace

nn::Block::Body make_graphed_callable(const ProcessGroup& group, const ModelView& model,
                                      nn::Block::Body forward) {
  return [callable = std::make_shared<GraphedCallable>(group, model, std::move(forward))](
             const variable_list& inputs) { return (*callable)(inputs); };
}

}  // namespace lockstep
