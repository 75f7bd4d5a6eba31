// A step on `DataParallel` beside one on `DistributedDataParallel`, with the same batches.
// usage: bench-data-parallel MODEL FOLDER STEPS_PER_BLOCK
#include <lockstep/lockstep.h>

#include "classifiers.h"
#include "timing.h"

int main(int /*argc*/, char** argv) {
  using namespace lockstep;
  const std::filesystem::path folder = argv[2];
  const ProcessGroup group = init_process_group({.print_table = false});
  const c10::Device device = group.device();
  at::globalContext().setBenchmarkCuDNN(true);
  // Their dimensions are the batch, the rank and the row.
  const io::TensorFile data = io::open_safetensors(folder / "data.safetensors");
  const at::Tensor inputs = data.at("input").read().to(device);
  const at::Tensor labels = data.at("labels").read().to(device);

  torch::nn::AnyModule of_whole = bench::make_model(argv[1]);
  torch::nn::AnyModule of_shares = bench::make_model(argv[1]);
  const DataParallelOptions options{
      .sharding = device.is_cpu() ? Sharding::optimizer : Sharding::none,
      .weights =
          match_weights(*of_whole.ptr(), io::open_weights(folder / "model.safetensors")).weights};
  DataParallel parallel(group, of_whole.ptr(), options);
  DistributedDataParallel ddp(group, *of_shares.ptr(), options);
  AdamW whole_optimizer(parallel, of_whole.ptr()->parameters(), 1e-5);
  AdamW shares_optimizer(ddp, of_shares.ptr()->parameters(), 1e-5);

  std::array<at::Tensor, 2> losses;
  std::array<int64_t, 2> steps{};
  const auto whole_step = [&] {
    const int64_t batch = steps[0]++ % inputs.size(0);
    whole_optimizer.zero_grad();
    const at::Tensor logits = parallel.run([&](const at::Tensor& x) { return of_whole.forward(x); },
                                           inputs[batch].flatten(0, 1));
    losses[0] = at::cross_entropy_loss(logits, labels[batch].flatten(0, 1));
    losses[0].backward();
    whole_optimizer.step();
  };
  const auto shares_step = [&] {
    const int64_t batch = steps[1]++ % inputs.size(0);
    shares_optimizer.zero_grad();
    const at::Tensor logits = of_shares.forward(inputs[batch][group.rank()]);
    losses[1] = ddp.backward_mean(at::cross_entropy_loss(logits, labels[batch][group.rank()]),
                                  logits.size(0));
    shares_optimizer.step();
  };
  // The difference is smaller than a machine's drift, so the ratio is the median of several.
  std::vector<std::array<double, 3>> rounds;
  for (int round = 0; round < 5; ++round) {
    const auto times = bench::in_turns(std::stoi(argv[3]), device, {whole_step, shares_step});
    rounds.push_back({times[0] / times[1], times[0], times[1]});
  }
  std::ranges::sort(rounds);
  if (group.rank() > 0) return 0;
  bench::result("ratio", rounds[2][0]);
  bench::result("whole_ms", rounds[2][1]);
  bench::result("shares_ms", rounds[2][2]);
  bench::result("whole_loss", losses[0].item<double>());
  bench::result("shares_loss", losses[1].item<double>());
}
