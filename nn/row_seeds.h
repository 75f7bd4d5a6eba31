#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

namespace lockstep::nn {

namespace detail {

/// What the next mask of dropout follows from.
struct LOCKSTEP_API Draws {
  /// Moves the seeds there, unless they are there already. The host does not wait for that.
  void move_to(c10::Device device);

  /// Undefined outside a `RowSeeds`.
  at::Tensor seeds;
  /// The masks that have been drawn from them.
  int64_t count = 0;
};

/// Those of this thread.
LOCKSTEP_API Draws& current_draws();

}  // namespace detail

/// While it lives, the dropout and drop path of lockstep's models take each row's masks from that
/// row's seed. A sample then gets the same masks on any rank, in any batch and on any device.
///
///     const nn::RowSeeds seeds(at::tensor(indices) + (step * dataset_size));
///     const at::Tensor logits = model(images);
///
/// The seeds are int64, and need only differ. The trainer sets them for each micro-batch.
class LOCKSTEP_API RowSeeds {
 public:
  explicit RowSeeds(const at::Tensor& seeds) : RowSeeds(detail::Draws{seeds}) {}
  /// For lockstep's own use.
  explicit RowSeeds(detail::Draws draws);
  RowSeeds(const RowSeeds&) = delete;
  RowSeeds& operator=(const RowSeeds&) = delete;
  ~RowSeeds();

 private:
  detail::Draws outer_;
};

}  // namespace lockstep::nn
