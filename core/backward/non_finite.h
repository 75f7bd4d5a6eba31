#pragma once

#include <lockstep/core/params/replica.h>
#include <lockstep/core/tensors/host_copy.h>

namespace lockstep::detail {

/// A float on `device`: 1 if any of these tensors has a NaN or an infinity, and otherwise 0. It
/// skips undefined tensors.
at::Tensor any_non_finite(const std::vector<at::Tensor>& tensors, c10::Device device);

/// Finds out which ranks produced a NaN or an infinity. The verdict stays on the device, where the
/// optimizer uses it. On a GPU the host reads it one step late, so that it never has to wait.
/// As an observer, it logs or throws for each verdict, on every rank alike.
class NonFiniteCheck final : public Observer {
 public:
  /// What becomes of such a step, from the strictest to the most lenient.
  enum class Policy : uint8_t {
    leave,   ///< The program may skip it, and a stock optimizer would apply it.
    skip,    ///< lockstep's optimizers leave it out.
    expect,  ///< A loss scaler brings it about on purpose.
  };

  explicit NonFiniteCheck(Replica& replica);

  void allow(Policy policy) { policy_ = std::max(policy_, policy); }

  /// Has the gradients of a collective looked at before they are mixed with the other ranks'.
  [[nodiscard]] Collective inspected(Collective reduction);
  /// Takes the verdict from these gradients alone.
  void inspect_instead(const std::vector<at::Tensor>& gradients);
  /// Forgets what was found since the last verdict. No such collective may be under way.
  void forget();

  /// Collective. Ends a reduction with its verdict.
  void conclude(Site site);
  /// The latest verdict: 1 or 0, as a float on the device.
  const at::Tensor& found_inf() const { return found_inf_; }
  /// Whether that verdict is 1. On a GPU this waits for the backward that it is about.
  bool last_was_bad();
  /// Whether the host knows, without waiting, that it is 0.
  bool known_to_be_finite() const { return unreviewed_.empty() && bad_in_a_row_ == 0; }

  void on_reduction(const std::vector<std::string>& /*notes*/, Site /*site*/) override {
    review_all_but(communicator_.device().is_cpu() ? 0 : 1);
  }
  void on_step(bool /*overwrites_edits*/) override { has_stepped_ = true; }
  void on_save(Site site) override;
  void on_detach() override;

 private:
  struct Verdict {
    int64_t reduction;
    /// Whether lockstep's optimizer was called between the reduction before and this one.
    bool follows_step;
    /// For each rank, whether its gradient was not finite.
    HostCopy by_rank;

    std::vector<int> ranks() const;
  };

  void review_all_but(size_t latest);
  void review(const Verdict& verdict);
  std::optional<std::string> find_spoiled_weight() const;

  Replica& replica_;
  Communicator& communicator_;
  Policy policy_ = Policy::leave;
  /// Scalars, each of which is finite only if the gradients that it stands for are.
  std::vector<at::Tensor> witnesses_;
  /// For each rank, whether the transport has blamed it. It is undefined until the first
  /// inspection.
  at::Tensor blamed_;
  at::Tensor found_inf_;
  std::deque<Verdict> unreviewed_;
  int64_t reductions_ = 0;
  bool has_stepped_ = false;
  /// The bad verdicts in a row, apart from those whose steps the program has skipped by itself.
  int bad_in_a_row_ = 0;
  /// Describes the latest bad verdict. A stock optimizer may have applied that gradient.
  std::string latest_fault_;
  bool has_reported_ = false;
};

}  // namespace lockstep::detail
