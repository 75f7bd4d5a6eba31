// Two ranks compute what one process computes with plain LibTorch.
#include <lockstep/core/activation_checkpointing.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/ema.h>
#include <lockstep/core/optimizer.h>
#include <lockstep/core/port_check.h>
#include <lockstep/core/precision.h>
#include <lockstep/core/schedule.h>

#include "net.h"

namespace compat {
namespace {

namespace optim = torch::optim;

template <class Count>
concept TakesCount = requires(DistributedDataParallel ddp, Count n) { ddp.backward(Tensor(), n); };
static_assert(TakesCount<int> && TakesCount<size_t> && TakesCount<Tensor>);

/// SGD with momentum, as an optimizer of a user's own.
class HeavyBall : public lockstep::Optimizer {
 public:
  HeavyBall(DistributedDataParallel& ddp, const lockstep::ParameterGroups& parameters)
      : Optimizer(ddp, parameters, std::make_unique<optim::SGDOptions>(0.05), {}) {}

 private:
  std::vector<std::string> moment_names(const optim::OptimizerOptions& /*options*/) const override {
    return {"velocity"};
  }

  void apply(const optim::OptimizerOptions& options, const Batch& batch) const override {
    expect(batch.steps.size() == batch.weights.size() && !batch.found_inf.item<bool>());
    for (size_t index = 0; index < batch.weights.size(); ++index) {
      const Tensor& velocity = batch.moments[0][index];
      velocity.mul_(0.9).add_(batch.gradients[index] / batch.divisor.value_or(at::ones({})));
      batch.weights[index].sub_(velocity, options.get_lr());
    }
  }
};

void check_plain_backward(const ProcessGroup& group) {
  Net net = group.rank() == 0 ? make_net() : Net();
  DistributedDataParallel attached(group, *net);
  DistributedDataParallel ddp(std::move(attached));
  attached = std::move(ddp);
  attached.check_replicas();
  const PlainNet plain;
  expect_weights(group, net, plain.weights, 0);

  (loss_sum(net(rows(group.rank()))) * group.size() / kRows).backward();
  plain.backward(0);
  plain.backward(1);
  expect_gradients(net, plain);
}

void check_accumulation(const ProcessGroup& group) {
  Net net = make_net();
  DistributedDataParallel ddp(group, *net);
  {
    const lockstep::Scope local = ddp.no_sync();
    expect(ddp.backward(loss_sum(net(rows(0, {group.rank(), 1}))), at::ones({}, at::kLong)) == 1);
  }
  const double count =
      group.rank() == 0 ? ddp.backward(loss_sum(net(rows(0, {2, 3}))), 3) : ddp.backward({}, 0);
  const PlainNet plain;
  plain.backward(0);
  expect(count == kRows);
  expect_gradients(net, plain);

  net->zero_grad();
  const auto forward_backward = [&](lockstep::Share share) {
    ddp.backward(loss_sum(net(rows(0, share))), share.size);
  };
  lockstep::check_port(ddp, kRows, forward_backward);
  lockstep::check_port(ddp, kRows, forward_backward, 1e-2, lockstep::Site::current());
}

void check_adamw(const ProcessGroup& group, Sharding sharding) {
  PlainNet plain;
  std::optional<nn::WithoutStorage> without(std::in_place);
  Net net;
  without.reset();
  const nn::Weights weights = [start = copy_state(*make_net())](const std::string& name) {
    return start.at(name).clone();
  };
  DistributedDataParallel ddp(
      group, *net,
      {.sharding = sharding, .bucket_bytes = 64, .check_replicas_every = 1, .weights = weights});
  const auto options = optim::AdamWOptions(0.05).eps(1e-4).amsgrad(true);
  lockstep::AdamW ours(ddp, net->parameters(), options, {.clip_norm = 0.5});
  optim::AdamW theirs(plain.parameters, options);
  lockstep::Ema ema(ddp, 0.75);
  NamedTensors average = copy_state(*make_net());
  for (int step = 0; step < 3; ++step) {
    ours.zero_grad();
    backward_own_share(group, ddp, net, step);
    ours.step();
    ema.update();

    theirs.zero_grad();
    plain.backward(step);
    const double norm = torch::nn::utils::clip_grad_norm_(plain.parameters, 0.5);
    theirs.step();
    for (auto& [name, mean] : average) mean = 0.75 * mean + 0.25 * plain.weights.at(name).detach();
    expect_close(ours.gradient_norm().squeeze(), at::scalar_tensor(norm));
  }
  {
    const lockstep::Scope averaged = ema.swap_in();
    expect_weights(group, net, average);
  }
  expect_weights(group, net, plain.weights);
}

/// Collective. `ours` takes three steps, and so does LibTorch's SGD with `options`.
void expect_like_sgd(const ProcessGroup& group, DistributedDataParallel& ddp, Net& net,
                     lockstep::Optimizer& ours, const optim::SGDOptions& options, double tolerance,
                     Line line = Line::current()) {
  const PlainNet plain;
  optim::SGD theirs(plain.parameters, options);
  for (int step = 0; step < 3; ++step) {
    ours.zero_grad(/*set_to_none=*/false);
    const Tensor result = ours.step([&] {
      backward_own_share(group, ddp, net, step);
      return at::ones({});
    });
    expect(result.item<double>() == 1 && !ours.gradient_norm().defined(), line);
    theirs.zero_grad();
    plain.backward(step);
    theirs.step();
  }
  expect_weights(group, net, plain.weights, tolerance, line);
}

void check_sgd(const ProcessGroup& group, Sharding sharding, bool compressed) {
  Net net = make_net();
  lockstep::DataParallelOptions parallel{sharding};
  if (compressed) parallel.compression = at::kBFloat16;
  DistributedDataParallel ddp(group, *net, parallel, lockstep::Site::current());
  const auto options = optim::SGDOptions(0.05).momentum(0.9).nesterov(true).weight_decay(0.1);
  std::vector<optim::OptimizerParamGroup> groups;
  for (const auto& child : net->children()) {
    groups.emplace_back(child->parameters(), std::make_unique<optim::SGDOptions>(options));
  }
  expect(lockstep::ParameterGroups(groups).groups.size() == 3);
  lockstep::SGD sgd(ddp, groups, optim::SGDOptions(1));
  expect_like_sgd(group, ddp, net, sgd, options, compressed ? 1e-2 : 1e-4);
}

void check_own_optimizer(const ProcessGroup& group, Sharding sharding) {
  Net net = make_net();
  DistributedDataParallel ddp(group, *net, {sharding});
  HeavyBall own(ddp, net->parameters());
  expect_like_sgd(group, ddp, net, own, optim::SGDOptions(0.05).momentum(0.9), 1e-4);
}

void check_optimizer_classes(const ProcessGroup& group) {
  Net net = make_net();
  DistributedDataParallel ddp(group, *net);
  const std::unique_ptr<optim::Optimizer> base =
      std::make_unique<lockstep::AdamW>(ddp, net->parameters());
  expect(base->defaults().get_lr() == 1e-3);
  expect(dynamic_cast<lockstep::AdamW*>(base.get()) != nullptr);
  expect(dynamic_cast<lockstep::SGD*>(base.get()) == nullptr);
  auto& ours = dynamic_cast<lockstep::Optimizer&>(*base);
  torch::serialize::OutputArchive output;
  torch::serialize::InputArchive input;
  expect_throws<std::exception>([&] { ours.save(output); });
  expect_throws<std::exception>([&] { ours.load(input); });
}

void check_schedule() {
  optim::SGD sgd({at::zeros({1})}, 2);
  lockstep::Schedule schedule(sgd, {2, 6, 0.2, 0.1});
  const double ripple = 0.45 * std::sqrt(0.5);
  int64_t step = 0;
  for (const double factor : {0.6, 1.0, 1.0, 0.55 + ripple, 0.55, 0.55 - ripple, 0.1}) {
    expect_close(schedule.factor(++step), factor);
    expect_close(sgd.param_groups()[0].options().get_lr(), 2 * factor);
    schedule.step();
  }
}

void check_autocast(const ProcessGroup& group) {
  nn::Linear linear(4, 2);
  const Tensor exact = linear(rows(0));
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat}) {
    const lockstep::Autocast autocast(group.device(), dtype);
    expect(linear(rows(0)).scalar_type() == dtype);
    expect_close(linear(rows(0)), exact, 0.05);
  }
  expect(linear(rows(0)).scalar_type() == at::kFloat);
}

void check_loss_scaler(const ProcessGroup& group, bool fused) {
  Net net = make_net();
  DistributedDataParallel ddp(group, *net);
  std::unique_ptr<optim::Optimizer> ours;
  if (fused) {
    ours = std::make_unique<lockstep::SGD>(ddp, net->parameters(), 0.05, lockstep::StepOptions{});
  } else {
    ours = std::make_unique<optim::SGD>(net->parameters(), 0.05);
  }
  expect(lockstep::LossScaler(group).current_scale().item<double>() == 65536);
  lockstep::LossScaler scaler(group, {8, 4, 0.125, 2});
  expect(!scaler.scale({}).defined());
  const PlainNet plain;
  optim::SGD theirs(plain.parameters, 0.05);
  const lockstep::Share share = own_share(group);
  // The scale grows after two good steps. In the third, one rank overflows and both skip.
  const std::array scales{8, 32, 4, 4};
  for (int step = 0; step < 4; ++step) {
    const double spoiled = step == 2 && group.rank() == 1 ? INFINITY : 1;
    ours->zero_grad();
    theirs.zero_grad();
    ddp.backward(scaler.scale(loss_sum(net(rows(step, share))) * spoiled), share.size);
    plain.backward(step);
    if (step == 0) {
      scaler.unscale(*ours);
      expect_gradients(net, plain);
    }
    scaler.step(*ours);
    scaler.update();
    if (step != 2) theirs.step();
    expect(scaler.current_scale().item<double>() == scales.at(step));
  }
  expect_weights(group, net, plain.weights);
}

void check_recomputation() {
  const PlainNet plain;
  plain.backward(0);
  Net net = make_net();
  const auto expect_runs = [&](int runs, const std::function<Tensor()>& forward,
                               Line line = Line::current()) {
    net->zero_grad();
    net->second->runs = 0;
    (loss_sum(forward()) / kRows).backward();
    expect(net->second->runs == runs, line);
    expect_gradients(net, plain, line);
  };
  lockstep::checkpoint_activations(*net);
  expect_runs(2, [&] { return net(rows(0)); });
  lockstep::checkpoint_activations(*net, false);
  expect_runs(1, [&] { return net(rows(0)); });
  expect_runs(2, [&] {
    return lockstep::recompute_in_backward(
        *net, {rows(0)}, [net](const nn::Block::Tensors& in) mutable { return net(in[0]); });
  });
  expect_throws<std::exception>([] { lockstep::checkpoint_activations(*torch::nn::Linear(1, 1)); });
}

void check_devices(const ProcessGroup& group) {
  const Net net = make_net();
  const Net frozen = lockstep::frozen_copy(group, *net, Net());
  expect_weights(group, frozen, copy_state(*net), 0);
  expect(!frozen->is_training() && !frozen->head->weight.requires_grad());
  expect(!frozen->head->weight.is_alias_of(net->head->weight));

  lockstep::audit_devices(group, *net);
  lockstep::audit_devices(group, *net, rows(0), std::vector{rows(1), rows(2)});
  expect_throws([&] { lockstep::audit_devices(group, *net, at::empty({1}, at::kMeta)); });
}

}  // namespace

void check_training(const ProcessGroup& group) {
  check_plain_backward(group);
  check_accumulation(group);
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer, Sharding::full}) {
    check_adamw(group, sharding);
    check_sgd(group, sharding, /*compressed=*/false);
    check_sgd(group, sharding, /*compressed=*/true);
    check_own_optimizer(group, sharding);
  }
  check_optimizer_classes(group);
  check_schedule();
  check_autocast(group);
  check_loss_scaler(group, /*fused=*/true);
  check_loss_scaler(group, /*fused=*/false);
  check_recomputation();
  check_devices(group);
}

}  // namespace compat
