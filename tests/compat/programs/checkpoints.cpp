// Everything that can be tracked goes through a checkpoint.
#include <lockstep/core/archive.h>
#include <lockstep/core/checkpoints.h>

#include "net.h"
#include "numbers.h"

namespace compat {
namespace {

struct Notes {
  void checkpoint(lockstep::Archive& archive) {
    loaded = archive.loading();
    if (loaded) expect(archive.has("count") && !archive.has("absent"));
    archive.field("count", count);
    archive.field("best", best);
    archive.field("done", done);
    archive.field("text", text);
    archive.field("losses", losses);
    archive.field("history", history);
    archive.per_rank("own", own);
  }

  bool loaded = false;
  int count = 0;
  double best = 0;
  bool done = false;
  std::string text;
  std::vector<float> losses;
  Tensor history;
  int64_t own = 0;
};

void check_own_state(const ProcessGroup& group, const fs::path& folder) {
  const Notes saved{false, 3, 0.25, true, "words", {1, 2}, pattern({2, 2}), 10 + group.rank()};
  Tensor next_draw;
  {
    Notes notes = saved;
    Tensor replay = pattern({group.rank() + 1});
    lockstep::Checkpoints checkpoints(group, folder, {.keep = 1}, lockstep::Site::current());
    checkpoints.track("notes", notes);
    checkpoints.track_per_rank("replay", replay);
    expect(!checkpoints.resume().has_value());
    checkpoints.save(1);
    checkpoints.save(2);
    checkpoints.wait();
    next_draw = at::rand({4});
  }
  group.barrier();
  expect(!fs::exists(folder / "step-00000001") && fs::exists(folder / "step-00000002"));

  Notes notes;
  Tensor replay;
  lockstep::Checkpoints checkpoints(group, folder);
  checkpoints.track("notes", notes);
  checkpoints.track_per_rank("replay", replay);
  expect(checkpoints.resume() == std::optional<int64_t>(2));
  expect(notes.loaded && notes.count == saved.count && notes.best == saved.best && notes.done);
  expect(notes.text == saved.text && notes.losses == saved.losses && notes.own == saved.own);
  expect(notes.history.equal(saved.history) && replay.equal(pattern({group.rank() + 1})));
  expect(at::rand({4}).equal(next_draw));
}

/// A loop with all of lockstep's own objects, which goes on from its folder's checkpoint.
struct Loop {
  Loop(const ProcessGroup& group, Sharding sharding)
      : ddp(group, *net, {sharding}),
        optimizer(ddp, net->parameters(), torch::optim::AdamWOptions(0.05).eps(1e-4)),
        schedule(optimizer, {.warmup_steps = 4}),
        scaler(group, {.initial_scale = 2, .growth_interval = 4}),
        ema(ddp, 0.5),
        loader(lockstep::make_data_loader<torch::data::samplers::SequentialSampler>(
            group, stacked_numbers(), 2)) {}

  void checkpoint(lockstep::Archive& archive) {
    archive.field("model", *net);
    archive.field("optimizer", optimizer);
    archive.field("schedule", schedule);
    archive.field("scaler", scaler);
    archive.field("ema", ema);
    archive.field("loader", *loader);
  }

  void take_two_steps(const ProcessGroup& group, const fs::path& folder) {
    lockstep::Checkpoints checkpoints(group, folder);
    checkpoints.track("loop", *this);
    auto step = static_cast<int>(checkpoints.resume().value_or(0));
    const lockstep::Share share = own_share(group);
    for (const auto& batch : *loader) {
      if (group.rank() == 0) expect(batch.data[0].item<int>() == 2 * step);
      optimizer.zero_grad();
      ddp.backward(scaler.scale(loss_sum(net(rows(step, share)))), share.size);
      scaler.step(optimizer);
      scaler.update();
      schedule.step();
      ema.update();
      if (++step % 2 == 0) break;
    }
    checkpoints.save(step);
    checkpoints.wait();
  }

  Net net = make_net();
  DistributedDataParallel ddp;
  lockstep::AdamW optimizer;
  lockstep::Schedule schedule;
  lockstep::LossScaler scaler;
  lockstep::Ema ema;
  std::unique_ptr<NumberLoader> loader;
};

void check_resumed_loop(const ProcessGroup& group, const fs::path& folder) {
  Loop(group, Sharding::full).take_two_steps(group, folder);
  Loop loop(group, Sharding::none);
  loop.take_two_steps(group, folder);

  const PlainNet plain;
  NamedTensors average = copy_state(*make_net());
  torch::optim::AdamW adamw(plain.parameters, torch::optim::AdamWOptions().eps(1e-4));
  for (int step = 0; step < 4; ++step) {
    adamw.param_groups()[0].options().set_lr(0.05 * (step + 1) / 4);
    adamw.zero_grad();
    plain.backward(step);
    adamw.step();
    for (auto& [name, mean] : average) mean = (mean + plain.weights.at(name).detach()) / 2;
  }
  expect_weights(group, loop.net, plain.weights);
  expect(loop.scaler.current_scale().item<double>() == 4);
  const lockstep::Scope averaged = loop.ema.swap_in();
  expect_weights(group, loop.net, average);
}

/// Four steps with one of LibTorch's optimizers, each after a resume.
template <class Stock, class Options>
void check_stock_optimizer(const ProcessGroup& group, const fs::path& folder,
                           const Options& options) {
  const PlainNet plain;
  Stock theirs(plain.parameters, options);
  torch::optim::StepLR their_schedule(theirs, 2, 0.5);
  for (int step = 0; step < 4; ++step) {
    Net net = make_net();
    DistributedDataParallel ddp(group, *net);
    Stock optimizer(net->parameters(), options);
    torch::optim::StepLR schedule(optimizer, 2, 0.5);
    lockstep::Checkpoints checkpoints(group, folder);
    checkpoints.track("model", *net);
    checkpoints.track("optimizer", optimizer);
    checkpoints.track("schedule", schedule);
    expect(checkpoints.resume().value_or(0) == step);
    backward_own_share(group, ddp, net, step);
    optimizer.step();
    schedule.step();
    checkpoints.save(step + 1);
    checkpoints.wait();

    theirs.zero_grad();
    plain.backward(step);
    theirs.step();
    their_schedule.step();
    expect_weights(group, net, plain.weights);
  }
}

}  // namespace

void check_checkpoints(const ProcessGroup& group, const fs::path& output) {
  using namespace torch::optim;
  check_own_state(group, output / "own");
  check_resumed_loop(group, output / "loop");
  check_stock_optimizer<SGD>(group, output / "sgd", SGDOptions(0.05).momentum(0.9));
  check_stock_optimizer<Adam>(group, output / "adam", AdamOptions(0.05).eps(1e-4));
  check_stock_optimizer<AdamW>(group, output / "adamw", AdamWOptions(0.05).eps(1e-4));
  check_stock_optimizer<RMSprop>(group, output / "rmsprop", RMSpropOptions(0.01).eps(1e-4));
  check_stock_optimizer<Adagrad>(group, output / "adagrad", AdagradOptions(0.05).eps(1e-4));
}

}  // namespace compat
