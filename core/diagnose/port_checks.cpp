#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/diagnose/checks.h>

namespace lockstep::detail {
namespace {

class PortChecks final : public Observer {
 public:
  explicit PortChecks(Replica& replica)
      : replica_(replica), unchecked_blocks_(replica.model.blocks()) {
    for (const ModelView::Entry& entry : replica.model.layers()) {
      if (entry.layer->scales_grad_by_freq() && replica.group.size() > 1) {
        throw std::invalid_argument(fmt::format(
            "\"{}\" has the option scale_grad_by_freq, which would count the tokens in one rank's "
            "rows, and not in the batch. Turn it off.",
            entry.name_of("weight")));
      }
      const auto traced = entry.layer->traced_layer();
      const auto trains = [](const auto& named) { return named.second.requires_grad(); };
      if (!traced || std::ranges::none_of(ModelView(entry.layer).parameters(), trains)) continue;
      // Nothing tells lockstep of an evaluation, which would be in the wrong mode.
      if (traced->is_training) refuse_tracing(*traced, "");
      traced_in_eval_.push_back(*traced);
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
    check_blocks();
  }

  void on_backward(bool /*is_synchronized*/) override {
    for (const nn::detail::TracedLayer& traced : traced_in_eval_) {
      if (traced.module.hasattr("training") && traced.module.is_training())
        refuse_tracing(traced, ", or call eval() on it to train it in that mode");
    }
  }

 private:
  template <class... Values>
  void warn(const char* topic, fmt::format_string<Values...> text, Values&&... values) const {
    replica_.communicator().warn_once(topic, fmt::format(text, std::forward<Values>(values)...));
  }

  [[noreturn]] static void refuse_tracing(const nn::detail::TracedLayer& traced,
                                          std::string_view other_remedy) {
    throw std::invalid_argument(fmt::format(
        "this model was traced, so {} stays in {} mode, and train() and eval() do not change it. "
        "Export the model with torch.jit.script{}.",
        traced.description, traced.is_training ? "training" : "eval", other_remedy));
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
        "ranks gain nothing. Use lockstep::DataParallel, or give each rank its share with "
        "lockstep::make_data_loader or share_of.");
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
  std::vector<nn::detail::TracedLayer> traced_in_eval_;
  /// The first two steps' gradients are compared, since one could be a warm-up on a constant input.
  int comparisons_left_ = replica_.sees_whole_batch ? 0 : 2;
  /// The sum and the norm of each bucket that this rank has sent.
  std::vector<at::Tensor> sums_and_norms_;
};

}  // namespace

std::shared_ptr<Observer> make_port_checks(Replica& replica) {
  return std::make_shared<PortChecks>(replica);
}

}  // namespace lockstep::detail
