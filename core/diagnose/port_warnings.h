#pragma once

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

/// Notices the ways in which a ported loop computes something else than it did in one process, and
/// says each of them once.
class PortWarnings {
 public:
  explicit PortWarnings(const ProcessGroup& group) : communicator_(group.communicator()) {}

  /// A loader has handed out a batch of that many samples over all ranks, or 0 for none.
  void note_batch(int64_t samples) { batch_size_ = samples; }
  /// This backward has a term that spans the whole batch, which it reached through a node of that
  /// name. If the loss has no other terms, the sizes of the shares do not matter.
  void note_whole_batch_term(std::string_view node_name) { whole_batch_node_ = node_name; }
  /// A backward has ended, which was `loss.backward()` if `is_plain`.
  void after_backward(bool is_plain);

 private:
  Communicator& communicator_;
  int64_t batch_size_ = 0;
  std::string_view whole_batch_node_;
};

/// Warns if the ranks compute the same gradients in their first steps, and so have the same batch.
class SameBatchCheck {
 public:
  /// Takes this rank's gradients of one bucket, before they are reduced.
  void inspect(const at::Tensor& gradients);
  /// Collective, at the end of each reduction.
  void conclude(Communicator& communicator, Site site);

 private:
  /// One step could be a warm-up on a constant input.
  int reductions_left_ = 2;
  /// The sum and the norm of each bucket.
  std::vector<at::Tensor> moments_;
};

}  // namespace lockstep::detail
