// The body's graph is recorded as usual, but the tensors that it saves are dropped. The first one
// that backward asks for runs the body again, which saves the same tensors in the same order. Side
// losses, in-place edits and double backward therefore need no special case.
#include <ATen/MemoryOverlap.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/activation_checkpointing.h>
#include <lockstep/core/model/forward_state.h>
#include <lockstep/core/transform/capture.h>

namespace lockstep {
namespace {

using detail::SavedVersion;
using detail::Unpack;
using detail::WeakTensor;
using nn::Block;

// With other strides, the body could take another path.
at::Tensor clone_with_strides(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_non_overlapping_and_dense())
    return tensor.clone();
  return tensor.new_empty_strided(tensor.sizes(), tensor.strides()).copy_(tensor);
}

// An expanded tensor cannot be edited in place.
bool can_be_edited(const at::Tensor& input) {
  return input.defined() && input.layout() == at::kStrided &&
         at::has_internal_overlap(input) != at::MemOverlap::Yes;
}

std::atomic<int64_t> recomputations = 0;

// The body or its caller may edit an input in place, so the second run needs a copy. One that
// several blocks get, such as a mask, is copied once for each forward.
at::Tensor copy_of_input(const at::Tensor& input) {
  if (!can_be_edited(input)) return input;
  struct Copy {
    WeakTensor input;
    SavedVersion version;
    WeakTensor copy;
    int64_t made_at = recomputations;
  };
  thread_local std::vector<Copy> copies;
  std::erase_if(copies, [](const Copy& each) {
    return each.input.expired() || each.copy.expired() || !each.version.is_current() ||
           each.made_at != recomputations;
  });
  for (const Copy& each : copies) {
    if (each.input._unsafe_get_target() != input.unsafeGetTensorImpl()) continue;
    if (at::Tensor copy(each.copy.lock()); copy.defined()) return copy;
  }
  at::Tensor copy = clone_with_strides(input);
  copies.push_back({WeakTensor(input.getIntrusivePtr()), SavedVersion(input),
                    WeakTensor(copy.getIntrusivePtr())});
  return copy;
}

/// One call of a body. The nodes of its graph keep it alive.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(const ModelView& module, const Block::Tensors& inputs, Block::BodyWithOutputs body,
                c10::Device device)
      : name_(module.root().type()),
        body_(std::move(body)),
        outer_(detail::current_saved_tensor_hooks()),
        replay_(outer_.prepare_replay()),
        state_(module, device) {
    for (const at::Tensor& input : inputs) {
      Input& kept = inputs_.emplace_back(Input{copy_of_input(input)});
      if (input.defined()) kept.version = SavedVersion(kept.tensor);
    }
  }

  Block::Tensors run_first(const Block::Tensors& inputs) {
    const std::vector<int64_t> before = versions_of(inputs);
    Block::Tensors outputs = run(inputs);
    edits_inputs_ = versions_of(inputs) != before;
    state_.after_forward();
    is_first_run_ = false;
    // They were kept until now, since the body itself may take a derivative.
    for (const Saved& saved : saved_) {
      if (const auto value = saved.value.lock()) *value = nullptr;
    }
    return outputs;
  }

 private:
  struct Input {
    at::Tensor tensor;
    std::optional<SavedVersion> version = {};
  };
  /// One tensor that the body saves. The nodes that need it own its value.
  struct Saved {
    at::ScalarType dtype;
    std::vector<int64_t> sizes;
    std::weak_ptr<Unpack> value = {};
  };

  static std::vector<int64_t> versions_of(const Block::Tensors& tensors) {
    std::vector<int64_t> versions;
    for (const at::Tensor& tensor : tensors) versions.push_back(detail::WriteMark(tensor).version);
    return versions;
  }

  Block::Tensors run(const Block::Tensors& inputs) {
    detail::SavedTensorHooks hooks = outer_;
    hooks.pack = [this](const at::Tensor& tensor) { return pack(tensor); };
    const Scope hooked = detail::use_saved_tensor_hooks(std::move(hooks));
    const Scope uncached = detail::without_autocast_cache();
    const Scope running = detail::defer([this] { is_running_ = false; });
    is_running_ = true;
    next_ = 0;
    return body_(inputs);
  }

  [[noreturn]] void refuse(const std::string& difference) const {
    throw std::invalid_argument(fmt::format(
        "the recomputed block {} ran differently the second time: {}. It must depend only on its "
        "inputs, its parameters, its buffers and the default generators.",
        name_, difference));
  }

  Unpack pack(const at::Tensor& tensor) {
    if (is_first_run_) saved_.push_back({tensor.scalar_type(), tensor.sizes().vec()});
    if (next_ == saved_.size()) refuse("it saved more tensors for backward");
    Saved& saved = saved_[next_++];
    if (saved.dtype != tensor.scalar_type() || tensor.sizes() != at::IntArrayRef(saved.sizes)) {
      refuse(fmt::format("it saved {} {} in place of {} {}", c10::toString(tensor.scalar_type()),
                         tensor.sizes(), c10::toString(saved.dtype), saved.sizes));
    }
    auto value = saved.value.lock();
    if (!value) saved.value = value = std::make_shared<Unpack>();
    *value = outer_.hold(tensor);
    // A later run's graph works too, in case the body leaves a tensor of it behind in a member.
    return [self = shared_from_this(), value] {
      if (!*value) self->run_again();
      return self->is_running_ ? (*value)() : std::exchange(*value, nullptr)();
    };
  }

  void run_again() {
    ++recomputations;
    std::vector<bool> needed;
    for (const Saved& saved : saved_) needed.push_back(!saved.value.expired());
    replay_([&] {
      state_.run([&] {
        Block::Tensors inputs;
        for (const auto& [tensor, version] : inputs_) {
          if (version) version->check();
          inputs.push_back(edits_inputs_ && can_be_edited(tensor) ? clone_with_strides(tensor)
                                                                  : tensor);
        }
        run(inputs);
      });
    });
    if (next_ != saved_.size()) refuse("it saved fewer tensors for backward");
    for (size_t index = 0; index < saved_.size(); ++index) {
      const auto value = saved_[index].value.lock();
      if (value && !needed[index]) *value = nullptr;
    }
  }

  std::string name_;
  Block::BodyWithOutputs body_;
  detail::SavedTensorHooks outer_;
  detail::Replay replay_;
  detail::ForwardState state_;
  std::vector<Input> inputs_;
  bool edits_inputs_ = false;
  std::vector<Saved> saved_;
  size_t next_ = 0;
  bool is_first_run_ = true;
  bool is_running_ = false;
};

c10::Device device_of(const ModelView& module, const Block::Tensors& inputs) {
  for (const at::Tensor& input : inputs) {
    if (input.defined() && !input.is_cpu()) return input.device();
  }
  const detail::NamedTensors parameters = module.parameters();
  return parameters.empty() ? at::kCPU : parameters.front().second.device();
}

Block::Tensors recompute(const ModelView& module, const Block::Tensors& inputs,
                         const Block::BodyWithOutputs& body) {
  if (!at::GradMode::is_enabled()) return body(inputs);
  const c10::Device device = device_of(module, inputs);
  if (detail::is_capturing(device)) {
    throw std::invalid_argument(
        "activation checkpointing cannot be part of a CUDA graph, which would recompute with other "
        "random numbers. Turn one of them off.");
  }
  return std::make_shared<Recomputation>(module, inputs, body, device)->run_first(inputs);
}

}  // namespace

at::Tensor recompute_in_backward(const ModelView& module, const Block::Tensors& inputs,
                                 const Block::Body& body) {
  return recompute(module, inputs,
                   [body](const auto& given) { return Block::Tensors{body(given)}; })[0];
}

void checkpoint_activations(const ModelView& model, bool enabled) {
  const auto blocks = model.blocks();
  if (blocks.empty()) {
    throw std::invalid_argument(
        "activation checkpointing needs a model whose blocks are marked. Derive them from "
        "lockstep::nn::Block.");
  }
  for (const auto& [name, layer] : blocks) {
    auto& wrapper = layer->block()->wrappers().recomputation;
    wrapper = std::bind_front(recompute, ModelView(layer));
    if (!enabled) wrapper = nullptr;
  }
}

}  // namespace lockstep
