#include "layout.h"

#include <fmt/format.h>

#include <lockstep/core/params/fully_sharded.h>
#include <lockstep/core/params/replicated.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

std::vector<Bucket*> Layout::add_buckets(const std::vector<ParameterState*>& parameters) {
  std::vector<Bucket*> added;
  for (auto& members : plan_buckets(parameters, replica_.options().bucket_bytes)) {
    added.push_back(buckets_.emplace_back(make_bucket(std::move(members))).get());
  }
  return added;
}

std::shared_ptr<Layout> make_layout(Replica& replica, const nn::Weights& weights) {
  switch (replica.options().sharding) {
    case Sharding::optimizer:
      return std::make_shared<ShardedOptimizer>(replica);
    case Sharding::full:
      return std::make_shared<FullySharded>(replica, weights);
    case Sharding::none:
      break;
  }
  return std::make_shared<Replicated>(replica);
}

std::string describe(const DataParallelOptions& options) {
  return fmt::format(
      "sharding {}, buckets of {} bytes, compression {}, a check every {} and broadcast_buffers {}",
      static_cast<int>(options.sharding), options.bucket_bytes,
      options.compression ? c10::toString(*options.compression) : "none",
      options.check_replicas_every, options.broadcast_buffers);
}

}  // namespace lockstep::detail
