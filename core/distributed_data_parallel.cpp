#include "distributed_data_parallel.h"

#include <fmt/format.h>

#include <lockstep/core/backward/coordinator.h>

namespace lockstep {

DistributedDataParallel::DistributedDataParallel(const ProcessGroup& group,
                                                 torch::nn::Module& model,
                                                 const DataParallelOptions& options, Site site)
    : replica_(std::make_shared<detail::Replica>(group, model, options, site)),
      attachment_(detail::BackwardCoordinator::of(group)->attach(replica_)) {}

DistributedDataParallel::DistributedDataParallel(DistributedDataParallel&&) noexcept = default;
DistributedDataParallel& DistributedDataParallel::operator=(DistributedDataParallel&&) noexcept =
    default;
DistributedDataParallel::~DistributedDataParallel() = default;

int64_t DistributedDataParallel::backward(const at::Tensor& loss_sum, int64_t count, Site site) {
  const c10::Device device = replica_->group().device();
  const auto refuse = [](const std::string& fault) {
    throw std::invalid_argument("ddp.backward: " + fault);
  };
  if (count < 0)
    refuse(fmt::format("the count is {}. Pass the number of terms in the sum.", count));
  if (loss_sum.defined() && loss_sum.numel() != 1) {
    refuse(fmt::format("the loss has {} elements. Pass their sum.", loss_sum.numel()));
  }
  if (count > 0 && !(loss_sum.defined() && loss_sum.requires_grad())) {
    refuse(
        "the loss does not depend on any trainable parameter. Compute it with gradients "
        "enabled, or pass ({}, 0) if this rank has nothing to add.");
  }
  if (count > 0 && loss_sum.device() != device && !loss_sum.is_cpu()) {
    refuse(fmt::format("the loss is on {}, but this rank's device is {}.", loss_sum.device().str(),
                       device.str()));
  }
  return detail::BackwardCoordinator::of(replica_->group())
      ->exact_backward(*replica_, loss_sum, count, site);
}

int64_t DistributedDataParallel::backward(const at::Tensor& loss_sum, const at::Tensor& count,
                                          Site site) {
  const c10::Device device = replica_->group().device();
  if (count.defined() && count.device() != device && !count.is_cpu()) {
    throw std::invalid_argument(
        fmt::format("ddp.backward: the count is on {}, but this rank's device is {}. Pass it as an "
                    "integer.",
                    count.device().str(), device.str()));
  }
  if (!count.defined() || count.numel() != 1 || count.is_floating_point()) {
    throw std::invalid_argument("ddp.backward: the count must be one integer.");
  }
  return backward(loss_sum, count.item<int64_t>(), site);
}

Scope DistributedDataParallel::no_sync() { return replica_->reducer().no_sync(); }

void DistributedDataParallel::check_replicas() const {
  replica_->communicator().together([&] { replica_->drift().check_structure(); }, replica_->site());
  replica_->drift().compare(replica_->site());
}

}  // namespace lockstep
