#pragma once

#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {

/// Under autocast on a GPU, casts the parameters of all linear layers of a bucket in one launch.
///
/// A write through `.data()` leaves no mark, so no cast is kept for long. Each is handed out once,
/// and those that are left go with the next backward or the next `Autocast`.
class WeightCasts {
 public:
  /// The parameter in that dtype, without a graph.
  at::Tensor take(const at::Tensor& parameter, at::ScalarType dtype);
  void clear();

  /// Counts the `Autocast`s that have begun.
  static inline std::atomic<uint64_t> scopes = 0;

 private:
  struct Cast {
    WriteMark source;
    at::Tensor values;
  };

  void cast_bucket(const Bucket& bucket, at::ScalarType dtype);

  std::mutex mutex_;
  uint64_t scope_ = 0;
  std::set<const Bucket*> buckets_;
  std::unordered_map<const ParameterState*, Cast> casts_;
};

}  // namespace lockstep::detail
