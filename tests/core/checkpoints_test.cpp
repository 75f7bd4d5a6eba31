#include <fstream>

#include "support/blocks.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

/// A ported loop with everything that has state.
struct Loop {
  Loop(const fs::path& folder, std::optional<Sharding> sharding, int seed)
      : model(Twins<Tower>::make(seed, 0.2)),
        ddp(group(), *model, small_buckets(sharding.value_or(Sharding::none))),
        checkpoints(group(), folder, {.keep = 2}) {
    if (sharding) {
      optimizer = std::make_unique<AdamW>(ddp, model->parameters(), 0.01);
    } else {
      optimizer = std::make_unique<torch::optim::AdamW>(model->parameters(), 0.01);
    }
    schedule.emplace(*optimizer, ScheduleOptions{.warmup_steps = 2, .cosine_steps = 8});
    group().seed_per_rank(seed);
    checkpoints.track("model", *model);
    checkpoints.track("optimizer", *optimizer);
    checkpoints.track("schedule", *schedule);
    checkpoints.track("scaler", scaler);
    checkpoints.track("ema", ema);
    checkpoints.track("note", note);
    checkpoints.track_per_rank("losses", losses);
    step = checkpoints.resume().value_or(0);
  }

  Loop& run_to(int64_t last) {
    while (step < last) {
      const Tensor loss = model->loss_sum(torch::randn({5, 20}, group().device()));
      optimizer->zero_grad();
      ddp.backward(scaler.scale(loss), 5);
      scaler.step(*optimizer);
      scaler.update();
      schedule->step();
      ema.update();
      losses.push_back(loss.item<double>());
      note += "step ";
      checkpoints.save(++step);
    }
    checkpoints.wait();
    return *this;
  }

  /// All of it as one vector.
  Tensor state() {
    std::vector<Tensor> all{scaler.current_scale().cpu().view(1), torch::tensor(losses),
                            torch::tensor({std::ssize(note)})};
    for (const bool averaged : {false, true}) {
      const Scope scope = averaged ? ema.swap_in() : nullptr;
      for (const auto& [name, tensor] : nn::detail::state_dict(*model))
        all.push_back(whole_parameter(group(), tensor).cpu().flatten().clone());
    }
    return torch::cat(all);
  }

  std::shared_ptr<Tower> model;
  DistributedDataParallel ddp;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<Schedule> schedule;
  LossScaler scaler{group(), {.initial_scale = 4, .growth_interval = 2}};
  Ema ema{ddp, 0.5};
  std::string note;
  std::vector<double> losses;
  int64_t step = 0;
  Checkpoints checkpoints;
};

TEST(Checkpoints, ResumeBitForBitWithAnyOptimizerAndSharding) {
  for (const auto sharding : std::vector<std::optional<Sharding>>{
           {}, Sharding::none, Sharding::optimizer, Sharding::full}) {
    const Tensor expected = Loop(scratch_folder(), sharding, 0).run_to(5).state();
    const fs::path folder = scratch_folder();
    Loop(folder, sharding, 0).run_to(3);
    EXPECT_TRUE(close(Loop(folder, sharding, 1).run_to(5).state(), expected, 0));
    EXPECT_FALSE(fs::exists(folder / "step-00000003"));
    EXPECT_TRUE(fs::exists(folder / "step-00000004"));
  }
}

TEST(Checkpoints, MoveBetweenShardingsAndOptimizers) {
  const Tensor expected = Loop(scratch_folder(), Sharding::none, 0).run_to(5).state();
  const fs::path folder = scratch_folder();
  Loop(folder, Sharding::full, 0).run_to(1);
  Loop(folder, std::nullopt, 1).run_to(2);
  Loop(folder, Sharding::optimizer, 2).run_to(3);
  Loop(folder, Sharding::full, 3).run_to(4);
  const Tensor found = Loop(folder, Sharding::none, 4).run_to(5).state();
  EXPECT_TRUE(torch::allclose(found, expected, 1e-3, 1e-4));
}

TEST(Checkpoints, AllRanksFallBackPastADamagedOne) {
  const std::vector<std::function<void(const fs::path&)>> harms{
      [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) {
        std::fstream(file).seekp(static_cast<int64_t>(fs::file_size(file) / 2)).put('\x5b');
      }};
  for (const auto& harm : harms) {
    for (const char* extension : {".safetensors", ".xxh3"}) {
      const fs::path folder = scratch_folder();
      Loop(folder, Sharding::optimizer, 0).run_to(2);
      if (rank() == 0)
        harm(folder / "step-00000002" / ("rank-" + std::to_string(ranks() - 1) + extension));
      Loop resumed(folder, Sharding::optimizer, 0);
      EXPECT_EQ(resumed.step, 1);
      EXPECT_EQ(resumed.run_to(2).step, 2);
    }
  }
}

TEST(Checkpoints, RefuseAnotherModelASecondJobAndAStepBack) {
  const fs::path folder = scratch_folder();
  Loop(folder, Sharding::none, 0).run_to(2);
  Checkpoints checkpoints(group(), folder);
  EXPECT_THAT(error_of([&] { checkpoints.save(1); }), HasSubstr("Call resume() first"));
  EXPECT_THAT(error_of([&] { Checkpoints(group(), folder); }), HasSubstr("another job is using"));
  Tower other;
  other.replace_module("head", nn::Linear(20, 4));
  checkpoints.track("model", other);
  EXPECT_THAT(error_of([&] { checkpoints.resume(); }),
              HasSubstr("\"model/head.weight\" is [4, 20] here but [3, 20]"));
}

template <class Stock>
void expect_exact_resume(const auto& options) {
  const auto run = [&](const fs::path& folder, int64_t last) {
    const auto net = Twins<>::make(0);
    Stock optimizer(net->parameters(), options);
    torch::optim::StepLR rates(optimizer, 2, 0.5);
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("model", *net);
    checkpoints.track("optimizer", optimizer);
    checkpoints.track("rates", rates);
    for (int64_t step = checkpoints.resume().value_or(0); step < last; ++step) {
      optimizer.zero_grad();
      net->loss_sum(numbers({3, 6}, step)).backward();
      optimizer.step();
      rates.step();
    }
    checkpoints.save(last);
    checkpoints.wait();
    return net->trunk->weight;
  };
  const fs::path folder = scratch_folder();
  run(folder, 3);
  const Tensor resumed = run(folder, 6);
  EXPECT_TRUE(close(resumed, run(scratch_folder(), 6), 0));
}

TEST(Checkpoints, HoldEachStockOptimizerAndItsScheduler) {
  using namespace torch::optim;
  expect_exact_resume<torch::optim::SGD>(telling_sgd());
  expect_exact_resume<Adam>(AdamOptions(0.01).amsgrad(true));
  expect_exact_resume<RMSprop>(RMSpropOptions(0.01).centered(true).momentum(0.5));
  if (group().device().is_cpu()) expect_exact_resume<Adagrad>(AdagradOptions(0.01).lr_decay(0.1));
}

TEST(Checkpoints, HoldLbfgsAndThePlateauScheduler) {
  const Tensor x = numbers({7, 6}, 1);
  const auto train = [&](const std::filesystem::path& folder, int64_t last) {
    const auto net = Twins<>::make(0);
    DistributedDataParallel ddp(group(), *net);
    torch::optim::LBFGS lbfgs(net->parameters(), torch::optim::LBFGSOptions(0.1).max_iter(2));
    using Plateau = torch::optim::ReduceLROnPlateauScheduler;
    Plateau plateau(lbfgs, Plateau::min, 0.5, /*patience=*/2);
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("model", *net);
    checkpoints.track("optimizer", lbfgs);
    checkpoints.track("scheduler", plateau);
    for (int64_t step = checkpoints.resume().value_or(0); step < last; ++step) {
      lbfgs.step([&] {
        lbfgs.zero_grad();
        return ddp.backward_mean(net->loss_sum(own(x)) / own(x).size(0),
                                 torch::tensor(own(x).size(0)));
      });
      plateau.step(static_cast<float>(step));
    }
    checkpoints.save(last);
    checkpoints.wait();
    return std::pair(net->trunk->weight, lbfgs.param_groups()[0].options().get_lr());
  };
  const auto folder = scratch_folder();
  train(folder, 2);
  const auto [weight, rate] = train(folder, 5);
  EXPECT_TRUE(close(weight, train(scratch_folder(), 5).first, 0));
  EXPECT_DOUBLE_EQ(rate, 0.05);
}

TEST(TiedWeight, LoadsUnderEitherName) {
  const auto path = scratch_folder() / ("tied-" + std::to_string(rank()) + ".safetensors");
  for (const std::string name : {"embedding", "output"}) {
    torch::nn::Module model;
    const Tensor weight = model.register_parameter("embedding", torch::zeros({3}));
    model.register_parameter("output", weight);
    io::save_safetensors(path, {{name, torch::ones({3})}});
    nn::fill(model, match_weights(model, io::open_weights(path)).weights);
    EXPECT_TRUE(close(weight, torch::ones({3}), 0)) << name;
  }
}

}  // namespace
}  // namespace lockstep::test
