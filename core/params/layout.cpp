#include "layout.h"

#include <lockstep/core/params/fully_sharded.h>

namespace lockstep::detail {

// The first buckets are small: they leave last, when no computation is left to overlap with them.
std::vector<Bucket*> Layout::add_buckets(const std::vector<Parameter*>& parameters) {
  constexpr int64_t kSmallestBucket = int64_t{1} << 20;
  struct Filling {
    size_t index;
    int64_t bytes;
  };
  std::vector<std::vector<Parameter*>> plan;
  std::map<at::ScalarType, Filling> filling;
  int64_t limit = std::min(kSmallestBucket, replica_.options.bucket_bytes);
  for (size_t index = 0; index < parameters.size(); ++index) {
    Parameter* const parameter = parameters[index];
    const auto [entry, is_new] =
        filling.try_emplace(c10::toRealValueType(parameter->dtype), Filling{plan.size(), 0});
    if (is_new) plan.emplace_back();
    plan[entry->second.index].push_back(parameter);
    entry->second.bytes += static_cast<int64_t>(parameter->tensor.nbytes());
    // A bias stays with its weight. Its gradient comes as late, and would hold up the next bucket.
    const bool bias_follows = index + 1 < parameters.size() &&
                              parameters[index + 1]->sizes.size() == 1 &&
                              parameter->sizes.size() > 1;
    if (entry->second.bytes < limit || bias_follows) continue;
    filling.erase(entry);
    limit = std::min(limit * 2, replica_.options.bucket_bytes);
  }
  std::vector<Bucket*> added;
  for (auto& members : plan)
    added.push_back(buckets_.emplace_back(make_bucket(std::move(members))).get());
  for (const Parameter* parameter : parameters) parameter->gradient->prepare();
  return added;
}

std::shared_ptr<Layout> make_layout(Replica& replica, const nn::Weights& weights) {
  switch (replica.options.sharding) {
    case Sharding::optimizer:
      return std::make_shared<ShardedOptimizer>(replica);
    case Sharding::full:
      return std::make_shared<FullySharded>(replica, weights);
    case Sharding::none:
      break;
  }
  return make_replicated_layout(replica);
}

}  // namespace lockstep::detail
