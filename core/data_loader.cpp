#include "data_loader.h"

#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {

ShareSampler::ShareSampler(const ProcessGroup& group, std::optional<size_t> samples,
                           SamplerOptions options, std::shared_ptr<LoaderPosition> position,
                           Site site)
    : rank_(group.rank()),
      ranks_(group.size()),
      samples_(static_cast<int64_t>(samples.value_or(0))),
      options_(options),
      sampler_(samples_, options),
      position_(std::move(position)) {
  if (!samples) throw std::invalid_argument("make_data_loader needs a dataset with a size().");
  // The order follows rank 0's generator, as a single process's would.
  const auto draw = static_cast<uint64_t>(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>());
  const std::string own = fmt::format("{} samples in batches of {}", samples_, options.batch_size);
  const auto all = group.communicator().gather({.operation = "make_data_loader", .site = site},
                                               wire::pack(draw, own));
  std::string first;
  wire::unpack(all[0], position_->seed, first);
  group.together([&] {
    if (own == first) return;
    throw std::invalid_argument(fmt::format(
        "the loader has {} here but {} on rank 0. Give every rank the whole dataset.", own, first));
  });
  if (rank_ > 0 && draw == position_->seed) group.seed_per_rank(draw);
}

void ShareSampler::reset() {
  next_ = *position_;
  if (std::exchange(options_.seed, next_.seed) != next_.seed)
    sampler_ = Sampler(samples_, options_);
}

std::optional<ShareRequest> ShareSampler::next(size_t /*batch_size*/) {
  const bool abandoned = position_->epoch != next_.epoch;
  if (abandoned || next_.batch >= sampler_.batches_per_epoch()) return {};
  const auto batch = sampler_.batch(next_.epoch, next_.batch++);
  const Share share = share_of(std::ssize(batch), rank_, ranks_);
  const auto own = batch.subspan(share.begin, share.size);
  return ShareRequest{{own.begin(), own.end()}};
}

}  // namespace lockstep::detail
