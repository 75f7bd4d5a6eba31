#include "block_sharding.h"

#include <fmt/format.h>

#include <lockstep/core/passes.h>

namespace lockstep::detail {
namespace {

constexpr size_t kNoUnit = SIZE_MAX;

// Autograd keeps views of the weights for backward. Emptying the storage under them frees the
// memory, and filling the same storage again brings them back.
void resize_storage(const at::Tensor& tensor, size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(bytes > 0 ? storage.allocator()->allocate(bytes)
                                        : c10::DataPtr(nullptr, tensor.device()));
  storage.set_nbytes(bytes);
}

}  // namespace

BlockSharding::BlockSharding(Reducer& reducer, std::deque<Bucket>& buckets,
                             const nn::Weights& weights, Site site)
    : reducer_(reducer), communicator_(reducer.group().communicator()), site_(site) {
  std::map<const void*, std::vector<size_t>> users;
  for (const auto& [prefix, module] : nn::detail::blocks_of(reducer.replica().model())) {
    for (const at::Tensor& parameter : module->parameters()) {
      auto& list = users[parameter.unsafeGetTensorImpl()];
      if (list.empty() || list.back() != units_.size()) list.push_back(units_.size());
    }
    units_.push_back(
        {.name = prefix.substr(0, prefix.size() - 1), .block = dynamic_cast<nn::Block*>(module)});
  }
  if (units_.empty()) {
    communicator_.throw_everywhere<std::invalid_argument>(
        "full sharding needs a model whose blocks are marked. Derive them from "
        "lockstep::nn::Block, "
        "or use the sharding optimizer.");
  }

  // Frozen parameters get buckets of their own, which never carry a gradient.
  std::map<std::tuple<std::vector<size_t>, at::ScalarType, bool>, std::vector<Slot*>> kinds;
  for (Slot& slot : reducer.slots()) {
    const auto found = users.find(slot.parameter.unsafeGetTensorImpl());
    if (found == users.end()) continue;
    kinds[{found->second, slot.dtype, slot.parameter.requires_grad()}].push_back(&slot);
  }
  for (auto& [kind, slots] : kinds) {
    Bucket& bucket = buckets.emplace_back(communicator_, std::move(slots), Sharding::full);
    const auto& [owners, dtype, trainable] = kind;
    for (const size_t unit : owners) units_[unit].buckets.push_back(&bucket);
    if (owners.size() == 1 && trainable) units_[owners[0]].own_buckets.push_back(&bucket);
    shard(bucket, weights);
  }
}

void BlockSharding::shard(Bucket& bucket, const nn::Weights& weights) {
  if (!weights) {
    std::vector<at::Tensor> parameters;
    for (const Slot* slot : bucket.slots) parameters.push_back(slot->parameter);
    broadcast_tensors(communicator_, parameters, 0, {.label = bucket.label, .site = site_});
  }
  communicator_.together([&] {
    const Scope slow = reducer_.group().slow_section();
    for (const Slot* slot : bucket.slots) {
      const Part part = slot->part(slot->own(bucket.own_weights));
      if (part.values.numel() == 0) continue;
      part.copy_from(nn::detail::value_for(slot->name, slot->parameter, weights));
    }
  });
  bucket.weights = bucket.own_weights.new_empty({bucket.elements});
  release(bucket);
}

Scope BlockSharding::wrap() {
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    units_[unit].block->wrappers().sharding = [this, unit](const auto& inputs, const auto& body) {
      return forward(unit, inputs, body);
    };
  }
  return {nullptr, [this](void*) {
            for (const Unit& unit : units_) {
              unit.block->wrappers().sharding = [](const auto&, const auto&) -> at::Tensor {
                throw std::invalid_argument(
                    "this model's weights ended with its fully sharded DistributedDataParallel. "
                    "Keep that alive, or call save_weights first.");
              };
            }
          }};
}

void BlockSharding::gather(Bucket& bucket, const std::string& label) {
  if (gathered_.contains(&bucket)) return;
  resize_storage(bucket.weights, bucket.weights.nbytes());
  auto& pending = gathered_[&bucket];
  pending = communicator_.post({Collective::Kind::all_gather, bucket.own_weights, bucket.weights},
                               {.label = label, .site = site_});
  pending->start();
}

void BlockSharding::release(Bucket& bucket) {
  if (auto node = gathered_.extract(&bucket); node && node.mapped()) node.mapped()->wait();
  // Whoever reads a parameter outside its block gets NaN, and not freed memory.
  const at::Tensor nan = bucket.own_weights.new_full({}, NAN);
  for (const Slot* slot : bucket.slots) slot->parameter.set_data(nan.expand(slot->sizes));
  resize_storage(bucket.weights, 0);
}

void BlockSharding::keep_only(std::initializer_list<size_t> units) {
  std::vector<Bucket*> unwanted;
  for (const auto& [bucket, pending] : gathered_) {
    const auto wants = [&](size_t unit) {
      return unit < units_.size() && std::ranges::count(units_[unit].buckets, bucket) > 0;
    };
    if (std::ranges::none_of(units, wants)) unwanted.push_back(bucket);
  }
  for (Bucket* bucket : unwanted) release(*bucket);
}

void BlockSharding::release_all() {
  keep_only({});
  in_backward_.reset();
}

void BlockSharding::enter(size_t unit, size_t next, const char* direction) {
  const at::NoGradGuard no_grad;
  const c10::InferenceMode normal_tensors(false);
  keep_only({unit, next});
  // The label holds the ranks to the same blocks in the same order.
  const std::string label = fmt::format("the {} of block \"{}\"", direction, units_[unit].name);
  for (Bucket* bucket : units_[unit].buckets) gather(*bucket, label);
  if (next < units_.size()) {
    for (Bucket* bucket : units_[next].buckets) gather(*bucket, label);
  }
  for (Bucket* bucket : units_[unit].buckets) {
    std::optional<PendingWork> pending = std::exchange(gathered_.at(bucket), {});
    if (!pending) continue;
    pending->wait();
    for (const Slot* slot : bucket->slots) slot->parameter.set_data(slot->view(bucket->weights));
  }
}

at::Tensor BlockSharding::forward(size_t unit, const nn::Block::Tensors& inputs,
                                  const nn::Block::Body& body) {
  enter(unit, unit + 1, "forward");
  at::Tensor output = body(inputs);
  keep_only({unit + 1});
  if (!output.requires_grad()) return output;
  const auto passes = Passes::of(reducer_.group());
  passes->expect_collectives();
  // Nodes run latest first, so when this fires, all later blocks have delivered their gradients.
  output.register_hook([this, passes, unit](const at::Tensor& /*gradient*/) {
    passes->reach(reducer_);
    passes->expect_collectives();
    const Scope stream = passes->on_bucket_stream();
    backward(unit);
  });
  return output;
}

void BlockSharding::backward(size_t unit) {
  leave_backward();
  enter(unit, unit > 0 ? unit - 1 : kNoUnit, "backward");
  in_backward_ = unit;
}

void BlockSharding::leave_backward() {
  if (!in_backward_) return;
  // Waiting for the block before keeps the whole gradients of at most two blocks in memory.
  for (Bucket* bucket : sending_) bucket->wait();
  sending_ = units_[*std::exchange(in_backward_, {})].own_buckets;
  for (Bucket* bucket : sending_) reducer_.send(*bucket);
}

void BlockSharding::end_backward() {
  leave_backward();
  release_all();
  for (Bucket* bucket : std::exchange(sending_, {})) bucket->wait();
}

void fill_replicated(torch::nn::Module& model, const std::deque<Slot>& slots,
                     const nn::Weights& weights, c10::Device device) {
  const auto fill = [&](const std::string& name, const at::Tensor& tensor) {
    const at::Tensor value = nn::detail::value_for(name, tensor, weights);
    if (value.is_same(tensor) && tensor.device() == device) return;
    tensor.set_data(at::empty_like(tensor, tensor.options().device(device)).copy_(value));
  };
  for (const Slot& slot : slots) {
    if (slot.bucket == nullptr) fill(slot.name, slot.parameter);
  }
  for (const auto& buffer : model.named_buffers()) fill(buffer.key(), buffer.value());
}

}  // namespace lockstep::detail
