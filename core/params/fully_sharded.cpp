#include "fully_sharded.h"

#include <fmt/format.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/tensors/across_ranks.h>

namespace lockstep::detail {

FullySharded::FullySharded(Replica& replica, const nn::Weights& weights)
    : ShardedOptimizer(replica) {
  std::map<const void*, std::set<size_t>> users;
  for (const auto& [name, layer] : replica.model.blocks()) {
    for (const auto& named : ModelView(layer).parameters())
      users[named.second.unsafeGetTensorImpl()].insert(units_.size());
    units_.push_back({.name = name, .block = layer->block()});
  }

  // Frozen parameters get buckets of their own, which carry no gradient while they stay frozen.
  std::map<std::tuple<std::set<size_t>, at::ScalarType, bool>, std::vector<Parameter*>> kinds;
  for (Parameter& parameter : replica.parameters) {
    const auto found = users.find(parameter.tensor.unsafeGetTensorImpl());
    if (found == users.end()) continue;
    kinds[{found->second, parameter.dtype, parameter.tensor.requires_grad()}].push_back(&parameter);
  }
  const auto pool = std::make_shared<BufferPool>();
  for (auto& [kind, parameters] : kinds) {
    auto bucket = std::make_unique<BlockBucket>(std::move(parameters), replica.group.size(), pool);
    const std::set<size_t>& owners = std::get<0>(kind);
    for (const size_t unit : owners) units_[unit].buckets.push_back(bucket.get());
    if (owners.size() == 1) units_[*owners.begin()].own_buckets.push_back(bucket.get());
    block_buckets_.push_back(bucket.get());
    buckets_.push_back(std::move(bucket));
  }
  replica.communicator().together([&] {
    refuse_overlap(replica.select());
    if (!units_.empty()) return;
    throw std::invalid_argument(
        "full sharding needs a model whose blocks are marked. Derive them from "
        "lockstep::nn::Block, or use the sharding optimizer.");
  });
  for (BlockBucket* bucket : block_buckets_) shard(*bucket, weights);
}

void FullySharded::shard(BlockBucket& bucket, const nn::Weights& weights) {
  std::vector<at::Tensor> tensors;
  for (const Parameter* parameter : bucket.parameters()) {
    restore_if_detached(replica_.group, parameter->tensor);
    tensors.push_back(parameter->tensor);
  }
  if (!weights) {
    broadcast_tensors(replica_.communicator(), tensors, 0,
                      {.label = bucket.label(), .site = replica_.site});
  }
  replica_.communicator().together([&] {
    const Scope slow = replica_.group.slow_section("filling " + bucket.label(), replica_.site);
    for (const Parameter* parameter : bucket.parameters()) {
      const TensorShard own = parameter->shard(parameter->own_part_of(bucket.own_weights()));
      if (own.values.numel() == 0) continue;
      own.copy_from(nn::detail::value_for(parameter->name, parameter->tensor, weights));
    }
  });
  std::vector<c10::Storage> storages;
  for (const at::Tensor& tensor : tensors) storages.push_back(tensor.storage());
  bucket.hide_parameters();
  // An alias from before would go on showing the initial values.
  for (size_t index = 0; index < tensors.size(); ++index) {
    const c10::Storage& storage = storages[index];
    if (!tensors[index].requires_grad() || storage.nbytes() != tensors[index].nbytes()) continue;
    revoke(storage, fmt::format("this tensor shared its memory with \"{}\", which has been fully "
                                "sharded since. Clone it first, or take the view inside the block.",
                                bucket.parameters()[index]->name));
  }
}

Scope FullySharded::attach(BackwardDriver& driver) {
  driver_ = &driver;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    units_[unit].block->wrappers().sharding = [this, unit](const auto& inputs, const auto& body) {
      return forward(unit, [&] { return body(inputs); });
    };
  }
  return defer([this] {
    driver_ = nullptr;
    for (const Unit& unit : units_) unit.block->wrappers().sharding = nullptr;
    for (BlockBucket* bucket : block_buckets_) bucket->detach();
  });
}

// The label names the block, so ranks that enter different blocks get an error.
void FullySharded::gather(size_t unit, at::ScalarType dtype, const std::string& label) {
  if (unit >= units_.size()) return;
  for (BlockBucket* bucket : units_[unit].buckets) {
    bucket->keep_assigned();
    bucket->prefetch(bucket->dtype() == at::kFloat ? dtype : bucket->dtype(),
                     {.label = label, .site = replica_.site});
    if (std::ranges::count(gathered_, bucket) == 0) gathered_.push_back(bucket);
  }
}

void FullySharded::keep_only(std::initializer_list<size_t> units) {
  std::erase_if(gathered_, [&](BlockBucket* bucket) {
    const auto uses = [&](size_t unit) {
      return unit < units_.size() && std::ranges::count(units_[unit].buckets, bucket) > 0;
    };
    if (bucket->is_running() || std::ranges::any_of(units, uses)) return false;
    bucket->release();
    return true;
  });
}

void FullySharded::run(size_t unit, bool keep_writes, const std::function<void()>& work) {
  const std::vector<BlockBucket*>& buckets = units_[unit].buckets;
  const auto end_run = [&](bool keep) {
    const PlainOperators plain;
    for (BlockBucket* bucket : buckets) bucket->end_run(keep);
  };
  {
    const PlainOperators plain;
    for (BlockBucket* bucket : buckets) bucket->gathered();
    for (BlockBucket* bucket : buckets) bucket->show_parameters();
  }
  try {
    work();
  } catch (...) {
    end_run(false);
    throw;
  }
  end_run(keep_writes);
}

FullySharded::Tensors FullySharded::forward(size_t unit, const std::function<Tensors()>& body) {
  // `torch.utils.checkpoint` runs a block again just before its backward, which needs it too.
  const bool is_repeated = current_backward() >= 0;
  {
    const PlainOperators plain;
    keep_only({unit, is_repeated ? unit - 1 : unit + 1});
    const std::string label = fmt::format("the forward of block \"{}\"", units_[unit].name);
    gather(unit, at::kFloat, label);
    if (!is_repeated) gather(unit + 1, at::kFloat, label);
  }
  Tensors outputs;
  run(unit, /*keep_writes=*/true, [&] {
    const Scope uncached = without_autocast_cache();
    outputs = at::GradMode::is_enabled() ? record(unit, body) : body();
  });
  if (!is_repeated) keep_only({unit + 1});
  return outputs;
}

// Autograd runs the latest nodes first. So when backward gets to a block, all later blocks have
// delivered their gradients.
void FullySharded::enter_backward(size_t unit, at::ScalarType dtype) {
  const PlainOperators plain;
  const bool accumulates = backward_accumulates_everything();
  if (accumulates) driver_->reach(replica_);
  const Scope stream = driver_->on_bucket_stream();
  const std::string label = fmt::format("the backward of block \"{}\"", units_[unit].name);
  const bool is_new = in_backward_ != unit || accumulates_ != accumulates;
  if (is_new) {
    if (!in_backward_ && !accumulates && current_backward() >= 0) {
      at_end_of_backward([weak = weak_from_this()] {
        if (const auto self = weak.lock()) self->end_backward(/*has_thrown=*/false);
      });
    }
    leave_backward();
    in_backward_ = unit;
    accumulates_ = accumulates;
    keep_only({unit, unit - 1});
  }
  gather(unit, dtype, label);
  if (is_new && unit > 0) gather(unit - 1, units_[unit - 1].backward_dtype, label);
  for (BlockBucket* bucket : units_[unit].buckets) bucket->gathered();
}

void FullySharded::leave_backward() {
  const auto unit = std::exchange(in_backward_, {});
  if (!unit || !accumulates_) return;
  // Waiting for the block before keeps the whole gradients of at most three blocks in memory.
  for (BlockBucket* bucket : std::exchange(sending_, {})) bucket->wait();
  for (BlockBucket* bucket : units_[*unit].own_buckets) {
    if (!bucket->is_trainable()) continue;
    driver_->send(replica_, *bucket);
    sending_.push_back(bucket);
  }
}

void FullySharded::end_backward(bool has_thrown) {
  const PlainOperators plain;
  if (!has_thrown) leave_backward();
  in_backward_.reset();
  keep_only({});
  for (BlockBucket* bucket : std::exchange(sending_, {})) bucket->wait();
}

// After an error the ranks may have run different blocks, and then there is nothing to compare.
void FullySharded::check_writes() {
  std::vector<std::pair<const Bucket*, at::Tensor>> sums;
  std::string occasion;
  for (BlockBucket* bucket : block_buckets_) {
    const auto [runs, sum] = bucket->take_sum_of_runs();
    occasion += fmt::format(" {}", runs);
    if (runs > 0) sums.emplace_back(bucket, sum);
  }
  expect_same_weights(sums, occasion);
}

// Every block counts as running while the result lives, so its forward gathers and frees nothing.
Scope FullySharded::unshard(const std::function<bool(int64_t)>& fits) {
  int64_t bytes = 0;
  for (const BlockBucket* bucket : block_buckets_) bytes += bucket->own_weights().nbytes();
  if (!fits(bytes * replica_.group.size())) return nullptr;
  const PlainOperators plain;
  for (size_t unit = 0; unit < units_.size(); ++unit) gather(unit, at::kFloat, "unshard");
  for (BlockBucket* bucket : block_buckets_) bucket->show_parameters();
  return defer([self = shared_from_this()] {
    const PlainOperators plain;
    for (BlockBucket* bucket : self->block_buckets_) bucket->end_run(/*keep_writes=*/true);
    self->keep_only({});
  });
}

bool FullySharded::begin_step(const std::vector<double>& rates) {
  if (std::ranges::any_of(block_buckets_, &BlockBucket::is_running))
    throw std::invalid_argument(
        "a step cannot change weights that are unsharded. End that scope first.");
  keep_only({});
  for (BlockBucket* bucket : block_buckets_) {
    bucket->keep_assigned();
    bucket->revoke_aliases();
  }
  return ShardedOptimizer::begin_step(rates);
}

}  // namespace lockstep::detail
