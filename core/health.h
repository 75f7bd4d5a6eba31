#pragma once

#include <c10/core/Event.h>

#include <lockstep/comm/communicator.h>

namespace lockstep::detail {

/// Finds out which ranks produced a NaN or an infinity. The verdict stays on the device, where the
/// optimizer uses it, and on a GPU the host reads it one step late, so that it never has to wait.
class Health {
 public:
  /// What becomes of such a step, from the strictest to the most lenient.
  enum class Policy {
    stop,    ///< A stock optimizer would apply it.
    skip,    ///< lockstep's optimizers leave it out.
    expect,  ///< A loss scaler brings it about on info.
  };

  explicit Health(Communicator& communicator);

  void allow(Policy policy) { policy_ = std::max(policy_, policy); }

  /// Has the gradients of a reduction looked at before they are mixed with the other ranks'.
  [[nodiscard]] Collective inspected(Collective reduction);
  /// Call it with no such reduction under way.
  void forget();

  /// Collective. Ends a reduction. With `adds_to_earlier`, a bad earlier verdict stands.
  void conclude(bool adds_to_earlier, Site site);

  /// 1 or 0, as a float on the device, for the latest reduction.
  const at::Tensor& found_inf() const { return found_inf_; }

  /// Reads the verdict that is still unread, if any, and logs or throws on every rank alike.
  void review();
  /// The same for a model that is being detached, where nothing may be thrown. An error is printed,
  /// and the job's exit status is not 0.
  void review_last() noexcept;

 private:
  Communicator& communicator_;
  Policy policy_ = Policy::stop;
  /// Scalars, each of which is finite only if what it stands for is.
  std::vector<at::Tensor> witnesses_;
  /// For each rank, whether the transport has blamed it.
  at::Tensor culprits_;
  at::Tensor found_inf_;
  at::Tensor unread_;
  std::optional<c10::Event> unread_arrives_;
  int64_t reductions_ = 0;
  int bad_in_a_row_ = 0;
};

/// Call it before a parameter is saved. On a GPU the verdict on its last gradient is still unread,
/// and a stock optimizer has applied that gradient whatever it was.
void review_gradient_of(const at::Tensor& parameter);

}  // namespace lockstep::detail
