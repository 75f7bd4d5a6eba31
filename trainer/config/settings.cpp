#include "settings.h"

namespace lockstep::trainer {
namespace {

void declare_model(Keys& keys, Settings::Model& model) {
  keys.add("model.weights", &model.weights);
  keys.add("model.weights_ema", &model.weights_ema);
  keys.add("model.weights_key", &model.weights_key);
  keys.add("model.weights_prefix", &model.weights_prefix);
  keys.add("model.dtype", &model.dtype).one_of({"fp32", "bf16", "fp64"}).fixed();
  keys.add("model.freeze", &model.freeze);
  keys.add("model.freeze_batch_norm", &model.freeze_batch_norm);
  keys.add("model.sync_batch_norm", &model.sync_batch_norm).formerly("false");
}

void declare_data(Keys& keys, Settings::Data& data) {
  keys.add("data.train", &data.train).input();
  keys.add("data.val", &data.val).input();
  keys.add("data.shuffle", &data.shuffle).fixed();
  keys.add("data.workers", &data.workers).at_least(0).at_most(256);
  keys.add("data.skip_unreadable", &data.skip_unreadable).at_least(0);
}

void declare_train(Keys& keys, Settings::Train& train) {
  keys.add("train.epochs", &train.epochs).at_least(1).at_most(1e9);
  keys.add("train.max_steps", &train.max_steps).at_least(1);
  keys.add("train.batch_size", &train.batch_size).at_least(1).at_most(1e9).fixed();
  keys.add("train.micro_batch_size", &train.micro_batch_size).at_least(1).at_most(1e9);
  keys.add("train.drop_last", &train.drop_last).fixed();
  keys.add("train.precision", &train.precision).one_of({"fp32", "bf16", "fp16"});
  keys.add("train.clip_norm", &train.clip_norm).above(0);
  keys.add("train.sharding", &train.sharding).one_of({"auto", "none", "optimizer", "full"});
  keys.add("train.activation_checkpointing", &train.activation_checkpointing);
  keys.add("train.val_every_steps", &train.val_every_steps).at_least(1);
  keys.add("train.tf32", &train.tf32);
  keys.add("train.cudnn_benchmark", &train.cudnn_benchmark);
  keys.add("train.deterministic", &train.deterministic);
  keys.add("train.log_every", &train.log_every).at_least(1);
  keys.add("train.trace_steps", &train.trace_steps).at_least(0).at_most(1000);
}

void declare_optimizer(Keys& keys, Settings::Optimizer& optimizer) {
  keys.add("optimizer.name", &optimizer.name).one_of({"adamw", "sgd"}).fixed();
  keys.add("optimizer.lr", &optimizer.lr).at_least(0);
  keys.add("optimizer.lr_scales", &optimizer.lr_scales).at_least(0);
  keys.add("optimizer.weight_decay", &optimizer.weight_decay).at_least(0);
  keys.add("optimizer.decay_vectors", &optimizer.decay_vectors);
  keys.add("optimizer.no_decay", &optimizer.no_decay);
  keys.add("optimizer.betas", &optimizer.betas)
      .at_least(0)
      .below(1)
      .when("optimizer.name", {"adamw"});
  keys.add("optimizer.eps", &optimizer.eps).above(0).when("optimizer.name", {"adamw"});
  keys.add("optimizer.momentum", &optimizer.momentum)
      .at_least(0)
      .below(1)
      .when("optimizer.name", {"sgd"});
  keys.add("optimizer.nesterov", &optimizer.nesterov).when("optimizer.name", {"sgd"});
}

void declare_schedule(Keys& keys, Settings::Schedule& schedule) {
  keys.add("schedule.name", &schedule.name).one_of({"constant", "cosine", "linear", "polynomial"});
  keys.add("schedule.warmup_steps", &schedule.warmup_steps).at_least(0);
  keys.add("schedule.warmup_epochs", &schedule.warmup_epochs).at_least(0).at_most(1e6);
  keys.add("schedule.start_lr", &schedule.start_lr).at_least(0);
  keys.add("schedule.final_lr", &schedule.final_lr)
      .at_least(0)
      .when("schedule.name", {"cosine", "linear", "polynomial"});
  keys.add("schedule.power", &schedule.power).above(0).when("schedule.name", {"polynomial"});
  keys.add("schedule.cosine_epochs", &schedule.cosine_epochs)
      .at_least(1)
      .at_most(1e6)
      .when("schedule.name", {"cosine"});
}

}  // namespace

void Settings::declare(Keys keys) {
  keys.add("seed", &seed).at_least(0).at_most(9e18).fixed();
  keys.add("output", &output);
  declare_model(keys, model);
  declare_data(keys, data);
  declare_train(keys, train);
  declare_optimizer(keys, optimizer);
  declare_schedule(keys, schedule);
  keys.add("checkpoint.every_steps", &checkpoint.every_steps).at_least(0);
  keys.add("checkpoint.every_s", &checkpoint.every_s).at_least(0).at_most(1e9);
  keys.add("checkpoint.keep", &checkpoint.keep).at_least(1).at_most(1e6);
  keys.add("distributed.backend", &distributed.backend).one_of({"auto", "nccl", "mpi", "shm"});
  keys.add("distributed.timeout_s", &distributed.timeout_s).above(0).at_most(1e8);
  keys.add("distributed.bucket_mb", &distributed.bucket_mb).above(0).at_most(1e6);
  keys.add("distributed.broadcast_buffers", &distributed.broadcast_buffers).formerly("true");
  keys.add("distributed.compression", &distributed.compression).one_of({"none", "bf16"});
}

void Settings::check(const Config& config) const {
  const auto require = [&](bool condition, const std::string& key, const std::string& fault) {
    if (!condition) config.refuse(key, fault);
  };
  require(optimizer.betas.size() == 2, "optimizer.betas", "give two, as in [0.9, 0.999].");
  require(!optimizer.nesterov || optimizer.momentum > 0, "optimizer.nesterov",
          "it needs a momentum above 0.");
  require(schedule.warmup_steps == 0 || schedule.warmup_epochs == 0, "schedule.warmup_epochs",
          "set this or warmup_steps, and not both.");
  require(schedule.start_lr <= optimizer.lr, "schedule.start_lr",
          "it is above optimizer.lr, which is the peak.");
  require(schedule.final_lr <= optimizer.lr, "schedule.final_lr",
          "it is above optimizer.lr, which is the peak.");
  require(train.precision == "fp32" || model.dtype != "fp64", "train.precision",
          "model.dtype fp64 has no mixed precision. Leave one of the two out.");
  require(train.precision != "fp16" || model.dtype == "fp32", "train.precision",
          "fp16 goes with model.dtype fp32. Use bf16 for both.");
}

}  // namespace lockstep::trainer
