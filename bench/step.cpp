// lockstep's side of a training step. peer.py is the other.
// usage: bench-step MODEL FOLDER STEPS_PER_BLOCK [none|bf16|autocast|recompute|graphs|steps-only]…
#include <ATen/DeviceAccelerator.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/lockstep.h>

#include "classifiers.h"
#include "timing.h"

namespace {

using namespace lockstep;

nn::Block::Body forward_of(torch::nn::AnyModule& model) {
  return [&model](const nn::Block::Tensors& in) { return model.forward(in[0]); };
}

uint64_t collectives_so_far(const ProcessGroup& group) {
  return group.communicator().channel().progress().status({}).sequence;
}

}  // namespace

int main(int argc, char** argv) {
  const std::set<std::string> flags(argv + 4, argv + argc);
  const std::filesystem::path folder = argv[2];
  const int steps = std::stoi(argv[3]);
  const ProcessGroup group = init_process_group({.print_table = false});
  const c10::Device device = group.device();
  const auto result = [&](const char* name, double value) {
    if (group.rank() == 0) bench::result(name, value);
  };
  at::globalContext().setBenchmarkCuDNN(true);

  const io::TensorFile data = io::open_safetensors(folder / "data.safetensors");
  const at::Tensor inputs = data.at("input").read().select(1, group.rank()).to(device);
  const at::Tensor labels = data.at("labels").read().select(1, group.rank()).to(device);
  const auto loss_sum = [&](const nn::Block::Body& forward, int64_t batch) {
    const int64_t index = batch % inputs.size(0);
    const Autocast autocast(device, flags.contains("autocast") ? at::kBFloat16 : at::kFloat);
    return at::cross_entropy_loss(forward({inputs[index]}), labels[index], {}, at::Reduction::Sum);
  };

  torch::nn::AnyModule model = bench::make_model(argv[1]);
  if (flags.contains("recompute")) checkpoint_activations(*model.ptr());
  const bool sharded = device.is_cpu() && !flags.contains("none");
  DataParallelOptions options{
      .sharding = sharded ? Sharding::optimizer : Sharding::none,
      .weights =
          match_weights(*model.ptr(), io::open_weights(folder / "model.safetensors")).weights,
      // The peer's BatchNorm is local too.
      .sync_batch_norm = false};
  if (flags.contains("bf16")) options.compression = at::kBFloat16;
  DistributedDataParallel ddp(group, *model.ptr(), options);
  AdamW optimizer(ddp, model.ptr()->parameters(), 1e-5);
  nn::Block::Body forward = forward_of(model);
  if (flags.contains("graphs")) forward = make_graphed_callable(group, *model.ptr(), forward);
  at::Tensor loss;
  int64_t batch = 0;
  const auto step = [&] {
    optimizer.zero_grad();
    loss = loss_sum(forward, batch++);
    ddp.backward(loss, labels[0].numel());
    optimizer.step();
  };
  step();
  result("first_step", 1);
  const auto mean_loss = [&] {
    return loss.item<double>() / static_cast<double>(labels[0].numel());
  };
  if (flags.contains("steps-only")) {
    result("step_ms", bench::milliseconds(steps, device, step));
    result("loss", mean_loss());
    if (device.is_cuda()) {
      const auto reserved = at::accelerator::getDeviceStats(device.index()).reserved_bytes[0];
      result("peak_mib", static_cast<double>(reserved.peak >> 20));
    }
    return 0;
  }

  // The limit: a second model, without lockstep. Its ranks still keep pace with the slowest.
  torch::nn::AnyModule plain = bench::make_model(argv[1]);
  nn::fill(*plain.ptr(), options.weights, device);
  const auto alone = [&] {
    plain.ptr()->zero_grad();
    loss_sum(forward_of(plain), 0).backward();
    group.barrier();
  };
  const std::vector<double> times = bench::in_turns(steps, device, {step, alone});
  result("step_ms", times[0]);
  result("alone_ms", times[1]);
  result("loss", mean_loss());

  // A barrier is nothing but the matching and watching that every collective goes through.
  const uint64_t before = collectives_so_far(group);
  step();
  const auto collectives = static_cast<double>(collectives_so_far(group) - before);
  result("watch_ms", collectives * bench::milliseconds(200, device, [&] { group.barrier(); }));
  if (!flags.contains("none")) return 0;
  result("optimizer_ms", bench::milliseconds(steps, device, [&] { optimizer.step(); }));
  result("reduce_ms", bench::milliseconds(steps, device, [&] { ddp.backward({}, 0); }));
  result("forward_ms", bench::milliseconds(steps, device, [&] { loss_sum(forward_of(plain), 0); }));
}
