// The sampler and the data loader.
#include <lockstep/core/data_loader.h>
#include <lockstep/core/sampler.h>

#include "numbers.h"

namespace compat {
namespace {

using Indices = std::vector<int64_t>;

Indices batch_of(lockstep::Sampler& sampler, int64_t epoch, int64_t index) {
  const std::span<const int64_t> batch = sampler.batch(epoch, index);
  return {batch.begin(), batch.end()};
}

void check_sampler() {
  const lockstep::Share share = lockstep::share_of(8, 2, 3);
  expect(share.begin == 6 && share.size == 2);

  lockstep::Sampler in_order(7, {.batch_size = 3, .shuffle = false});
  expect(batch_of(in_order, 0, 1) == Indices{3, 4, 5} && batch_of(in_order, 0, 2) == Indices{6});
  expect(lockstep::Sampler(7, {.batch_size = 3}).batches_per_epoch() == 3);
  expect(lockstep::Sampler(7, {.batch_size = 3, .drop_last = true}).batches_per_epoch() == 2);

  lockstep::Sampler shuffled(50, {.batch_size = 50, .seed = 1});
  lockstep::Sampler reseeded(50, {.batch_size = 50, .seed = 2});
  const Indices first = batch_of(shuffled, 0, 0);
  expect(first != batch_of(shuffled, 1, 0) && first != batch_of(reseeded, 0, 0));
  expect(first == batch_of(shuffled, 0, 0));
  expect(std::get<0>(at::tensor(first).sort()).equal(at::arange(50)));
}

/// Collective. One epoch's samples over all ranks, in order.
Tensor read_epoch(const ProcessGroup& group, NumberLoader& loader) {
  std::vector<Tensor> batches;
  for (const NumberLoader::Batch& batch : loader) {
    expect(batch.target.equal(-batch.data));
    batches.push_back(at::cat(group.all_gather(batch.data)));
  }
  expect(std::ssize(batches) == loader.batches_per_epoch());
  return at::cat(batches);
}

}  // namespace

void check_loader(const ProcessGroup& group) {
  check_sampler();

  const std::unique_ptr<NumberLoader> shuffled = lockstep::make_data_loader(
      group, stacked_numbers(), torch::data::DataLoaderOptions(4).workers(1));
  // The ninth sample is a batch of its own, in which one rank has no rows.
  expect(shuffled->batches_per_epoch() == 3 && shuffled->epoch() == 0);
  expect(std::get<0>(read_epoch(group, *shuffled).sort()).equal(at::arange(9)));
  expect(shuffled->epoch() == 1);

  const auto in_order = lockstep::make_data_loader<torch::data::samplers::SequentialSampler>(
      group, stacked_numbers(), torch::data::DataLoaderOptions(4).drop_last(true));
  expect(read_epoch(group, *in_order).equal(at::arange(8)));

  const auto whole = lockstep::make_data_loader<torch::data::samplers::SequentialSampler>(
      group, stacked_numbers(), 3);
  expect(read_epoch(group, *whole).equal(at::arange(9)));
}

}  // namespace compat
