#include "same_data.h"

#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/core/checkpoint/random_state.h>
#include <lockstep/core/diagnose/checksums.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kSamplesCompared = 16;

// With the same seed on every rank, random augmentation is the same too.
std::vector<uint64_t> checksums_of_samples(const ProcessGroup& group, int64_t samples,
                                           const BatchPlan::ReadSamples& read) {
  RandomState random(group.device());
  const Scope restore(nullptr, [&](void*) { random.restore(); });
  random.seed(0);
  std::vector<size_t> indices;
  const int64_t count = std::min(samples, kSamplesCompared);
  for (int64_t index = 0; index < count; ++index) indices.push_back(index * samples / count);
  std::vector<at::Tensor> tensors = read(indices);
  std::erase_if(tensors, [](const at::Tensor& each) { return !each.defined(); });
  for (at::Tensor& tensor : tensors) tensor = tensor.to_dense().cpu();
  return checksums(tensors);
}

}  // namespace

void warn_if_datasets_differ(const ProcessGroup& group, int64_t samples,
                             const BatchPlan::ReadSamples& read, Site site) {
  if (group.size() == 1 || samples == 0) return;
  constexpr uint64_t kVaries = 0;
  std::vector<uint64_t> own;
  try {
    const Scope slow = group.slow_section("reading samples to compare the datasets", site);
    own = checksums_of_samples(group, samples, read);
    const std::vector<uint64_t> again = checksums_of_samples(group, samples, read);
    for (size_t index = 0; index < own.size(); ++index) {
      if (index >= again.size() || again[index] != own[index]) own[index] = kVaries;
    }
  } catch (const std::exception&) {
    own.clear();  // The loader throws again if it ever needs that sample.
  }
  const auto all = group.all_gather(wire::pack(own), site);
  if (group.rank() != 0) return;
  for (int rank = 1; rank < group.size(); ++rank) {
    std::vector<uint64_t> theirs;
    wire::unpack(all[rank], theirs);
    const auto agree = [](uint64_t one, uint64_t other) {
      return one == other || one == kVaries || other == kVaries;
    };
    if (own.size() != theirs.size() || std::ranges::equal(own, theirs, agree)) continue;
    return group.communicator().warn_once(
        "datasets",
        fmt::format("the dataset of {} has other samples on rank {} than on rank 0, "
                    "so held-out samples may end up in training. Make any random split before the "
                    "first loader and after torch::manual_seed, or with a generator of its own.",
                    describe({.operation = "the loader", .site = site}), rank));
  }
}

}  // namespace lockstep::detail
