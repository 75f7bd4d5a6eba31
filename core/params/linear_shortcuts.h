#pragma once

#include <lockstep/core/model_view.h>
#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {

/// Has each `nn::Linear` write its weight gradient straight into the bucket whenever that place is
/// free, and take its casts from `WeightCasts`. This changes no result. Once the model is detached,
/// the layers behave as before.
void use_linear_shortcuts(const ModelView& model);

/// Under autocast on a GPU, casts the parameters of all linear layers of a bucket in one launch.
///
/// A write through `.data()` leaves no mark, so no cast is kept for long. Each is handed out once,
/// and those that are left go with the next backward or the next `Autocast`.
class WeightCasts {
 public:
  /// The parameter in that dtype, without a graph.
  at::Tensor take(const at::Tensor& tensor, at::ScalarType dtype);
  void clear();

 private:
  std::mutex mutex_;
  uint64_t autocasts_begun_ = 0;
  /// The parameters that linear layers have asked for at any time.
  std::unordered_set<const Parameter*> of_linear_layers_;
  std::set<const Bucket*> cast_buckets_;
  /// Each cast, with the mark that its parameter had.
  std::unordered_map<const Parameter*, std::pair<at::Tensor, WriteMark>> casts_;
};

}  // namespace lockstep::detail
