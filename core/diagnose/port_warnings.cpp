#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/diagnose/checks.h>

namespace lockstep::detail {
namespace {

class PortWarnings final : public Observer {
 public:
  explicit PortWarnings(Replica& replica)
      : replica_(replica), unchecked_blocks_(replica.model.blocks()) {
    // The BatchNorms of a script that was traced in eval mode never train.
    std::optional<std::string> in_eval;
    for (const ModelView::Entry& entry : replica.model.layers()) {
      if (const auto traced = entry.layer->traced_layer()) {
        if (!traced->is_training) in_eval = entry.name_of("");
        warn_of_tracing(entry.layer, *traced);
      }
      if (in_eval && (entry.name + ".").starts_with(*in_eval)) continue;
      if (replica.group.size() > 1 && entry.layer->is_batch_norm())
        unchecked_norms_.push_back(entry);
    }
  }

  void on_send(const at::Tensor& gradients) override {
    if (comparisons_left_ > 0)
      sums_and_norms_.push_back(at::stack({gradients.sum(), gradients.norm()}).to(at::kDouble));
  }

  std::string note() override {
    if (sums_and_norms_.empty()) return wire::pack(0.0, 0.0);
    const at::Tensor own = at::stack(std::exchange(sums_and_norms_, {})).abs().sum(0).cpu();
    return wire::pack(own[0].item<double>(), own[1].item<double>());
  }

  void on_reduction(const std::vector<std::string>& notes, Site /*site*/) override {
    check_batches(notes);
    check_batch_norms();
    check_blocks();
  }

  // The sizes of the shares do not matter to a loss whose only term spans the whole batch.
  void on_backward(const Backward& backward) override {
    const int ranks = replica_.group.size();
    if (!backward.is_plain || backward.batch_size % ranks == 0) return;
    if (!backward.whole_batch_node.empty() && !backward_also_goes_around(backward.whole_batch_node))
      return;
    warn("shares",
         "a batch of {} does not split evenly over {} ranks, so loss.backward() weighs its "
         "samples unequally. Call ddp.backward_mean(loss, rows) with this rank's number of rows.",
         backward.batch_size, ranks);
  }

  // A new leaf may be an input, or a replaced head. An input is new at each step, so a leaf that
  // comes back is being trained.
  void on_foreign_leaf(const at::Tensor& leaf, bool reached_a_model) override {
    std::erase_if(leaves_, [](const auto& entry) { return entry.second.expired(); });
    if (!leaves_.contains(leaf.unsafeGetTensorImpl())) {
      replica_.check_structure();
      leaves_.emplace(leaf.unsafeGetTensorImpl(), leaf.getIntrusivePtr());
    } else if (reached_a_model) {
      warn("unregistered",
           "a trainable tensor of shape {} gets gradients step after step, but it is not "
           "registered in any attached model, so they are not reduced. If it is a weight, pass it "
           "to register_parameter, or its module to register_module.",
           leaf.sizes());
    }
  }

 private:
  template <class... Values>
  void warn(const char* topic, fmt::format_string<Values...> text, Values&&... values) const {
    replica_.communicator().warn_once(topic, fmt::format(text, std::forward<Values>(values)...));
  }

  void warn_of_tracing(const std::shared_ptr<Layer>& script,
                       const nn::detail::TracedLayer& traced) const {
    const NamedTensors parameters = ModelView(script).parameters();
    if (std::ranges::none_of(parameters, [](auto& each) { return each.second.requires_grad(); }))
      return;
    warn("traced",
         "this model was traced, so {} stays in {} mode, and train() and eval() do not change it. "
         "Export the model with torch.jit.script.",
         traced.description, traced.is_training ? "training" : "eval");
  }

  // Ranks whose gradients have the same sums and norms have the same batch.
  void check_batches(const std::vector<std::string>& notes) {
    if (comparisons_left_ == 0) return;
    const auto is_like_first = [&](const std::string& note) {
      const auto [first_sum, first_norm] = wire::read<double, double>(notes[0]);
      const auto [sum, norm] = wire::read<double, double>(note);
      // A GPU's rounding varies from run to run.
      return std::abs(norm - first_norm) < 1e-6 * first_norm &&
             std::abs(sum - first_sum) < 1e-6 * (first_sum + first_norm);
    };
    const bool same = notes.size() > 1 && std::ranges::all_of(notes, is_like_first);
    comparisons_left_ = same ? comparisons_left_ - 1 : 0;
    if (!same || comparisons_left_ > 0) return;
    warn(
        "same batch",
        "all ranks compute the same gradients, so they seem to be feeding the same batch, and more "
        "ranks gain nothing. Use lockstep::make_data_loader, or take each rank's rows with "
        "share_of.");
  }

  // A layer in eval mode may be frozen for good, or may start to train later.
  void check_batch_norms() {
    std::erase_if(unchecked_norms_, [&](const ModelView::Entry& entry) {
      if (!entry.layer->is_training()) return false;
      if (tag_of(entry.layer->norm_key()) != nullptr) return true;
      warn("BatchNorm",
           "BatchNorm \"{}\" takes its statistics from each rank's own share, so the result "
           "differs from one process's. To use the whole batch, call synchronize_batch_norm, or in "
           "the trainer set model.sync_batch_norm.",
           entry.name);
      return true;
    });
  }

  // `forward` is not virtual, so a call through the type of a wrapped module goes past the block.
  // One rank may skip a block, so this warns only if no checkpointed block has run.
  void check_blocks() {
    const auto blocks = std::exchange(unchecked_blocks_, {});
    const auto has_run = [](const auto& entry) {
      return entry.layer->block()->wrappers().have_run;
    };
    if (blocks.empty() || !blocks[0].layer->block()->wrappers().recomputation ||
        std::ranges::any_of(blocks, has_run))
      return;
    warn("blocks",
         "activation checkpointing is on, but the first step ran no block, such as \"{}\". Call a "
         "wrapped layer as a lockstep::nn::AsBlock<Layer>, and not as a Layer.",
         blocks[0].name);
  }

  Replica& replica_;
  std::vector<ModelView::Entry> unchecked_blocks_;
  std::vector<ModelView::Entry> unchecked_norms_;
  /// The first two steps' gradients are compared, since one could be a warm-up on a constant input.
  int comparisons_left_ = 2;
  /// The sum and the norm of each bucket that this rank has sent.
  std::vector<at::Tensor> sums_and_norms_;
  std::map<const void*, WeakTensor> leaves_;
};

}  // namespace

std::shared_ptr<Observer> make_port_warnings(Replica& replica) {
  return std::make_shared<PortWarnings>(replica);
}

}  // namespace lockstep::detail
