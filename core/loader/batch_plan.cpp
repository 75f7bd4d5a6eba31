#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/batch_plan.h>
#include <lockstep/core/tensors/random_state.h>

namespace lockstep::detail {
namespace {

// `num_replicas_` is protected, so it is reached through a pointer to a member.
struct DistributedSamplerAccess : torch::data::samplers::DistributedSampler<> {
  static constexpr auto kReplicas = &DistributedSamplerAccess::num_replicas_;
};

}  // namespace

BatchPlan::BatchPlan(ProcessGroup group, int64_t samples, const SamplerOptions& options,
                     std::optional<AnySampler> users_sampler, Site site)
    : group_(std::move(group)),
      samples_(samples),
      options_(options),
      users_sampler_(std::move(users_sampler)),
      site_(site),
      generator_at_reset_(std::make_shared<RandomState>(at::kCPU)),
      coordinator_(BackwardCoordinator::of(group_)) {
  if (!users_sampler_) return;
  const auto* const split =
      dynamic_cast<torch::data::samplers::DistributedSampler<>*>(users_sampler_->base);
  if (split != nullptr && split->*DistributedSamplerAccess::kReplicas > 1) {
    throw std::invalid_argument(
        "make_data_loader splits each batch over the ranks itself, so a DistributedSampler would "
        "leave most of the data out. Pass a RandomSampler or a SequentialSampler.");
  }
}

void BatchPlan::begin_epoch() {
  if (!users_sampler_ || group_.rank() != 0) return;
  *generator_at_reset_ = RandomState(at::kCPU);
  users_sampler_->reset();
}

Indices BatchPlan::draw(int64_t epoch, int64_t index) {
  if (!users_sampler_) {
    if (index >= batches_per_epoch()) return {};
    const auto batch = seeded_.batch(epoch, index);
    return {batch.begin(), batch.end()};
  }
  Indices batch = group_.rank() == 0 ? users_sampler_->next(options_.batch_size) : Indices();
  if (options_.drop_last && std::ssize(batch) < options_.batch_size) batch.clear();
  const Call call{.operation = "the next batch of the loader", .site = site_};
  wire::unpack(group_.communicator().gather(call, wire::pack(batch))[0], batch);
  return batch;
}

Share BatchPlan::share(int64_t batch_size, int64_t part, int64_t parts) const {
  const Share own = share_of(batch_size, group_.rank(), group_.size());
  const Share micro = share_of(own.size, part, parts);
  return {own.begin + micro.begin, micro.size};
}

Scope BatchPlan::begin_loop() {
  pass_ = std::make_shared<LoaderPass>();
  return defer([pass = std::weak_ptr(pass_)] {
    if (const auto alive = pass.lock()) alive->is_open = false;
  });
}

void BatchPlan::hand_out(int64_t batch_size, int64_t part, int64_t parts) {
  std::vector<int64_t> rows;
  for (int rank = 0; rank < group_.size(); ++rank)
    rows.push_back(share_of(share_of(batch_size, rank, group_.size()).size, part, parts).size);
  coordinator_->shares.hand_out(pass_, std::move(rows));
}

void BatchPlan::complete_loop() {
  if (pass_) pass_->complete();
}

bool BatchPlan::ended_with_joined_tail(int64_t drawn) const {
  const auto [whole, tail] = std::div(samples_, options_.batch_size);
  return !users_sampler_ && drawn > 0 && drawn == whole && tail < group_.size();
}

void BatchPlan::checkpoint(Archive& archive, int64_t drawn) {
  if (!users_sampler_) {
    archive.field("seed", options_.seed);
    if (archive.loading()) seeded_ = Sampler(samples_, options_);
    return;
  }
  if (group_.rank() != 0) return;
  AnySampler& sampler = *users_sampler_;
  std::string bytes;
  if (!archive.loading() && sampler.base != nullptr) {
    torch::serialize::OutputArchive saved;
    sampler.base->save(saved);
    std::ostringstream stream;
    saved.save_to(stream);
    bytes = std::move(stream).str();
  }
  archive.field("sampler", bytes);
  archive.field("generator", *generator_at_reset_);
  if (!archive.loading()) return;
  // Many samplers have an empty `save` and `load`, so it is first wound forward to its place.
  const Scope go_on = defer([present = RandomState(at::kCPU)]() mutable { present.restore(); });
  generator_at_reset_->restore();
  sampler.reset();
  for (int64_t index = 0; index < drawn; ++index) sampler.next(options_.batch_size);
  if (sampler.base == nullptr || bytes.empty()) return;
  torch::serialize::InputArchive saved;
  saved.load_from(bytes.data(), bytes.size());
  sampler.base->load(saved);
}

}  // namespace lockstep::detail
