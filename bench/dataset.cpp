// Training samples a second on one core, for the data of any config.
// usage: bench-dataset CONFIG.yaml [key=value …]
#include <lockstep/data/prefetch.h>
#include <lockstep/trainer/run/run_context.h>

#include "timing.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  trainer::JobDefinition job(trainer::with_built_in_parts({}));
  job.load(trainer::Command::check, argv[1], {argv + 2, argv + argc});
  const trainer::RunContext run(init_process_group({.print_table = false}), job,
                                trainer::Command::check);
  const data::Dataset& dataset = *run.task->train;
  constexpr int kBatch = 16;
  int64_t next = 0;
  const auto requests = [&] {
    data::Request request{.epoch = next / dataset.size()};
    while (request.indices.size() < kBatch) request.indices.push_back(next++ % dataset.size());
    return request;
  };
  data::Prefetcher prefetcher(dataset, requests, at::kCPU, 1);
  bench::result("per_second",
                1000 * kBatch / bench::milliseconds(2, at::kCPU, [&] { prefetcher.next(); }));
}
