#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/backward/non_finite.h>
#include <lockstep/core/checkpoint/contents.h>
#include <lockstep/core/rollback.h>
#include <lockstep/core/tensors/random_state.h>

namespace lockstep::detail {

struct Rollback::Mark {
  State state;
  /// Its rank is always 0, because an archive copies the state that the ranks share only there.
  Contents copy;
  std::map<const void*, std::string> parameter_keys;
  Buffers::Groups buffers;
  std::optional<RandomState> random;
  int64_t writes_to_weights = 0;
};

Rollback::Rollback(const DistributedDataParallel& ddp) : replica_(ddp.replica()) {}

int64_t Rollback::writes_to_weights() const {
  int64_t writes = 0;
  for (const Parameter& parameter : replica_->parameters) writes += parameter.tensor._version();
  return writes;
}

bool Rollback::begin(State state, Work work) {
  end();
  auto mark = std::make_shared<Mark>();
  if (work.is_arbitrary) {
    mark->random.emplace(replica_->group.device());
    for (const Parameter& parameter : replica_->parameters)
      mark->parameter_keys.emplace(parameter.tensor.unsafeGetTensorImpl(), parameter.name);
  }
  // Each reduction remembers the buffers anyway, so a plain step needs no copy of its own.
  if (std::exchange(buffers_may_be_edited_, work.is_arbitrary)) {
    const PlainOperators plain;
    replica_->buffers.remember();
  }
  mark->buffers = replica_->buffers.remembered();
  mark->writes_to_weights = writes_to_weights();
  mark->copy.room = work.most_bytes;
  mark->copy.parameter_keys = mark->parameter_keys;
  try {
    Archive archive(mark->copy);
    state(archive);
  } catch (const Contents::TooLarge&) {
    return can_undo_ = false;
  }
  mark->state = std::move(state);
  mark_ = std::move(mark);
  return true;
}

void Rollback::pass_point_of_no_return() { can_undo_ = false; }

void Rollback::end() {
  mark_.reset();
  can_undo_ = true;
}

std::exception_ptr Rollback::meet(const std::exception& error) const {
  return replica_->communicator().give_up(error);
}

bool Rollback::undo() {
  if (!can_undo_ || !mark_) return can_undo_;
  if (writes_to_weights() != mark_->writes_to_weights) return false;

  Contents earlier{.loading = true,
                   .device = replica_->group.device(),
                   .on_gpu = mark_->copy.on_gpu,
                   .parameter_keys = mark_->parameter_keys};
  for (const auto& [key, shard] : mark_->copy.snapshot) {
    const auto read = [flat = shard.values.view(-1)](int64_t first, int64_t count) {
      return flat.narrow(0, first, count);
    };
    earlier.pieces[key].push_back(
        {{shard.values.scalar_type(), shard.values.sizes().vec(), read}, shard.with({})});
  }
  Archive archive(earlier);
  mark_->state(archive);
  if (mark_->random) mark_->random->restore();

  const PlainOperators plain;
  if (!replica_->buffers.go_back_to(mark_->buffers)) return false;
  // Weights that have overflowed may be the very cause of the error.
  std::vector<at::Tensor> weights;
  for (const Parameter& parameter : replica_->parameters) {
    if (parameter.tensor.requires_grad()) weights.push_back(shard_of(parameter.tensor).values);
  }
  return any_non_finite(weights, replica_->group.device()).item<float>() == 0;
}

}  // namespace lockstep::detail
