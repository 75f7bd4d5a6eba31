#include "distributed_data_parallel.h"

#include <fmt/format.h>

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/diagnose/checks.h>
#include <lockstep/core/transform/sync.h>

namespace lockstep {
namespace {

using detail::BackwardCoordinator;
using detail::Replica;
using detail::Totals;

/// The words for the arguments of `backward` or `backward_mean`, for errors.
struct Terms {
  const char* call;
  const char* count;
  const char* reduction;

  [[noreturn]] void refuse(const std::string& fault) const {
    throw std::invalid_argument(fmt::format("{}: {}", call, fault));
  }
};
constexpr Terms kSum{"ddp.backward", "count", "sum"};
constexpr Terms kMean{"ddp.backward_mean", "weight", "mean"};

double read_count(const Replica& replica, const at::Tensor& count, const Terms& words) {
  const c10::Device device = replica.group.device();
  if (!count.defined() || count.numel() != 1 || count.is_complex()) {
    words.refuse(fmt::format("the {} must be one real number.", words.count));
  }
  if (count.device() != device && !count.is_cpu()) {
    words.refuse(fmt::format("the {} is on {}, but this rank's device is {}. Pass it as a number.",
                             words.count, count.device().str(), device.str()));
  }
  return count.item<double>();
}

void check_loss(const Replica& replica, const at::Tensor& loss, double count, const Terms& words) {
  const c10::Device device = replica.group.device();
  if (!(count >= 0) || std::isinf(count)) {
    words.refuse(fmt::format("the {} is {}. Pass the number of terms in the {}.", words.count,
                             count, words.reduction));
  }
  if (loss.defined() && loss.numel() != 1) {
    words.refuse(
        fmt::format("the loss has {} elements. Pass their {}.", loss.numel(), words.reduction));
  }
  if (count > 0 && !(loss.defined() && loss.requires_grad())) {
    words.refuse(
        "the loss does not depend on any trainable parameter. Compute it with gradients "
        "enabled, or pass ({}, 0) if this rank has nothing to add.");
  }
  if (count > 0 && loss.device() != device && !loss.is_cpu()) {
    words.refuse(fmt::format("the loss is on {}, but this rank's device is {}.",
                             loss.device().str(), device.str()));
  }
}

// Joining the job has given all ranks rank 0's generators. Unless the program has seeded them
// since, the ranks part again, so that their dropout differs.
void leave_shared_seed(const ProcessGroup& group) {
  const auto shared = std::exchange(group.communicator().seed_from_joining, {});
  const uint64_t seed = at::globalContext().defaultGenerator(at::kCPU).current_seed();
  if (shared == seed && group.rank() > 0) group.seed_per_rank(seed);
}

}  // namespace

DistributedDataParallel::DistributedDataParallel(const ProcessGroup& group, const ModelView& model,
                                                 const DataParallelOptions& options, Site site)
    : DistributedDataParallel(group, model, options, /*sees_whole_batch=*/false, site) {
  leave_shared_seed(group);
}

DistributedDataParallel::DistributedDataParallel(const ProcessGroup& group, const ModelView& model,
                                                 const DataParallelOptions& options,
                                                 bool sees_whole_batch, Site site)
    : replica_(std::make_shared<Replica>(group, model, options, sees_whole_batch, site)) {
  const detail::PlainOperators plain;
  const auto coordinator = BackwardCoordinator::of(group);
  std::shared_ptr<detail::Observer> port_checks;
  group.together(
      [&] {
        port_checks = detail::make_port_checks(*replica_);
        synced_norms_ = detail::synchronize_while_attached(*replica_);
      },
      site);
  reducer_ = std::make_shared<detail::Reducer>(replica_);
  attachment_ = coordinator->attach(reducer_);
  replica_->observers.push_back(detail::make_drift_check(*replica_));
  replica_->observers.push_back(port_checks);
}

at::Tensor DistributedDataParallel::backward_mean(const at::Tensor& loss, double weight,
                                                  bool retain_graph, Site site) {
  check_loss(*replica_, loss, weight, kMean);
  const auto options = at::dtype(at::kDouble).device(replica_->group.device());
  const at::Tensor loss_sum =
      weight > 0 ? loss.detach().reshape({}).to(options) * weight : at::zeros({}, options);
  const Totals total =
      BackwardCoordinator::of(replica_->group)
          ->backward(*reducer_, loss, weight, {weight, loss_sum}, retain_graph, site);
  const at::Tensor mean = total.loss_sum / total.count;
  return mean.to(loss.defined() && loss.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

at::Tensor DistributedDataParallel::backward_mean(const at::Tensor& loss, const at::Tensor& weight,
                                                  bool retain_graph, Site site) {
  return backward_mean(loss, read_count(*replica_, weight, kMean), retain_graph, site);
}

double DistributedDataParallel::backward(const at::Tensor& loss_sum, double count, Site site) {
  check_loss(*replica_, loss_sum, count, kSum);
  const auto coordinator = BackwardCoordinator::of(replica_->group);
  return coordinator
      ->backward(*reducer_, loss_sum, /*weight=*/1, {count}, /*retain_graph=*/false, site)
      .count;
}

double DistributedDataParallel::backward(const at::Tensor& loss_sum, const at::Tensor& count,
                                         Site site) {
  return backward(loss_sum, read_count(*replica_, count, kSum), site);
}

Scope DistributedDataParallel::no_sync() { return reducer_->no_sync(); }

void DistributedDataParallel::check_replicas() const {
  replica_->group.together([&] { replica_->check_structure(); }, replica_->site);
  replica_->check_before_saving(replica_->site);
}

}  // namespace lockstep
