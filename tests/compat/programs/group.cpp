// The group and its collectives, metrics, traces and signals.
#include <csignal>
#include <fstream>
#include <future>

#include <lockstep/comm/process_group.h>
#include <lockstep/comm/to_device.h>
#include <lockstep/core/metrics.h>
#include <lockstep/core/stop_signals.h>
#include <lockstep/core/trace.h>

#include "checks.h"

namespace compat {
namespace {

using lockstep::Reduce;
using lockstep::Site;

void check_tensor_collectives(const ProcessGroup& group) {
  const Tensor first = pattern({4}, 0);
  const Tensor second = pattern({4}, 1);
  const Tensor own = pattern({4}, group.rank());
  // `call` gets a copy of this rank's tensor, or else room for a result of another size.
  const auto leaves = [&](const Tensor& wanted, const std::function<void(const Tensor&)>& call,
                          Line line = Line::current()) {
    const Tensor tensor = wanted.numel() == own.numel() ? own.clone() : at::zeros_like(wanted);
    call(tensor);
    expect_close(tensor, wanted, 1e-6, line);
  };
  const auto half = [&](const Tensor& whole) { return whole.chunk(2)[group.rank()]; };
  const Site site = Site::current();

  leaves(first + second, [&](const Tensor& t) { group.all_reduce(t); });
  leaves(first + second, [&](const Tensor& t) { group.all_reduce_async(t).wait(); });
  for (const auto& entry : std::map<Reduce, Tensor>{{Reduce::sum, first + second},
                                                    {Reduce::min, first.minimum(second)},
                                                    {Reduce::max, first.maximum(second)}}) {
    const Reduce op = entry.first;
    leaves(entry.second, [&](const Tensor& t) { group.all_reduce(t, op, site); });
    leaves(entry.second, [&](const Tensor& t) { group.all_reduce_async(t, op, site).wait(); });
    leaves(half(entry.second), [&](const Tensor& t) { group.reduce_scatter(t, own, op, site); });
    leaves(half(entry.second),
           [&](const Tensor& t) { group.reduce_scatter_async(t, own, op, site).wait(); });
  }
  leaves(half(first + second), [&](const Tensor& t) { group.reduce_scatter(t, own); });
  leaves(half(first + second), [&](const Tensor& t) { group.reduce_scatter_async(t, own).wait(); });
  leaves(first, [&](const Tensor& t) { group.broadcast(t); });
  leaves(first, [&](const Tensor& t) { group.broadcast_async(t).wait(); });
  leaves(second, [&](const Tensor& t) { group.broadcast(t, 1, site); });
  leaves(second, [&](const Tensor& t) { group.broadcast_async(t, 1, site).wait(); });
  leaves(at::cat({first, second}), [&](const Tensor& t) { group.all_gather(t, own); });
  leaves(at::cat({first, second}), [&](const Tensor& t) { group.all_gather_async(t, own).wait(); });

  const std::vector<Tensor> uneven = group.all_gather(pattern({group.rank() + 1, 3}));
  expect(uneven.size() == 2 && uneven[0].equal(pattern({1, 3})) &&
         uneven[1].equal(pattern({2, 3})));
}

void check_host_collectives(const ProcessGroup& group) {
  const int rank = group.rank();
  group.barrier();
  lockstep::Work work;
  work = group.barrier_async();
  work.wait();
  expect(group.any(rank == 1) && !group.any(false));
  expect(group.all(true) && !group.all(rank == 1));
  const std::vector<std::string> words = group.all_gather(std::string_view(rank == 0 ? "a" : "bc"));
  expect(words == std::vector<std::string>{"a", "bc"});

  static_assert(std::is_same_v<decltype(group.reduce(1)), int64_t>);
  static_assert(std::is_same_v<decltype(group.reduce(1.0F)), double>);
  expect(group.reduce(rank + 1) == 3);
  expect(group.reduce(rank + 0.5, Reduce::min) == 0.5);
  expect(group.reduce(rank, Reduce::max, Site::current()) == 1);

  bool ran = false;
  group.together([&] { ran = true; });
  expect(ran);
}

struct MaskedImage {
  auto tensors() { return std::tie(image, mask); }

  Tensor image;
  Tensor mask;
};

void check_local_calls(const ProcessGroup& group) {
  const Tensor x = pattern({2});
  expect(group.to_device(x).equal(x));
  expect(group.to_device(torch::data::Example<>(x, -x)).target.equal(-x));
  expect(group.to_device(MaskedImage{x, -x}).mask.equal(-x));
  using Nested = std::map<std::string, std::tuple<std::vector<Tensor>, std::optional<Tensor>, int>>;
  expect(std::get<1>(group.to_device(Nested{{"a", {{x}, -x, 1}}}).at("a"))->equal(-x));
  expect(group.to_device(std::pair(x, std::string("name"))).second == "name");

  const uint64_t seed = group.seed_per_rank(7);
  const Tensor drawn = at::rand({4});
  torch::manual_seed(seed);
  expect((seed == 7) == (group.rank() == 0) && drawn.equal(at::rand({4})));

  auto threads = std::async(std::launch::async, [&] {
    group.bind_thread();
    return at::get_num_threads();
  });
  expect(threads.get() == at::get_num_threads());

  lockstep::Scope slow = group.slow_section();
  slow.reset();
  for (const char* name : {"lockstep", "LibTorch", "MPI", "NCCL"}) {
    expect(lockstep::versions().find(name) != std::string::npos);
  }
}

void check_mean(const ProcessGroup& group) {
  lockstep::Mean mean;
  expect(std::isnan(mean.reduce(group).value));
  mean.add(at::ones({3}), 3);
  if (group.rank() == 1) mean.add(10.0, 2);
  const lockstep::Mean::Result result = mean.reduce(group);
  expect(result.value == 2 && result.count == 8);
}

void check_trace(const ProcessGroup& group, const fs::path& path) {
  const lockstep::Trace trace(group);
  {
    const lockstep::Scope span = trace.span(c10::str("span of rank ", group.rank()));
    group.barrier();
  }
  trace.save(path);
  if (group.rank() != 0) return;
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  for (const char* part : {"traceEvents", "span of rank 0", "span of rank 1"}) {
    expect(text.str().find(part) != std::string::npos);
  }
}

}  // namespace

void check_group(const ProcessGroup& group, const fs::path& output) {
  expect(group.size() == 2 && group.device() == c10::Device(c10::kCPU));
  const std::vector<ProcessGroup> copies(2, group);
  check_tensor_collectives(copies.at(group.rank()));
  check_host_collectives(group);
  check_local_calls(group);
  check_mean(group);
  check_trace(group, output / "trace.json");
}

void check_stop_signals(const ProcessGroup& group, const lockstep::StopSignals& stop) {
  static_assert(lockstep::kStoppedBySignal == 75);
  expect(!stop.received(group));
  if (group.rank() == 1) expect(std::raise(SIGUSR1) == 0);
  expect(stop.received(group));
}

}  // namespace compat
