#pragma once

#include <lockstep/trainer/config.h>

namespace lockstep::trainer {

/// The keys that every task has. docs/config.md says what each means.
struct Settings {
  using Path = std::filesystem::path;

  void declare(Keys keys);
  /// Throws for keys that contradict each other.
  void check(const Config& config) const;

  int64_t seed = 0;
  Path output = "runs/default";

  struct Model {
    std::optional<Path> weights;
    bool weights_ema = false;
    std::optional<std::string> weights_key;
    std::optional<std::string> weights_prefix;
    std::string dtype = "fp32";
    std::vector<std::string> freeze;
    bool freeze_batch_norm = false;
    bool sync_batch_norm = true;
  } model;

  struct Data {
    Path train;
    Path val;
    bool shuffle = true;
    std::optional<int64_t> workers;
    int64_t skip_unreadable = 0;
  } data;

  struct Train {
    int64_t epochs = 1;
    std::optional<int64_t> max_steps;
    int64_t batch_size = 64;
    std::optional<int64_t> micro_batch_size;
    bool drop_last = false;
    std::string precision = "fp32";
    std::optional<double> clip_norm;
    std::string sharding = "auto";
    bool activation_checkpointing = false;
    std::optional<int64_t> val_every_steps;
    bool tf32 = false;
    bool cudnn_benchmark = true;
    bool deterministic = false;
    int64_t log_every = 10;
    int64_t trace_steps = 0;
  } train;

  struct Optimizer {
    std::string name = "adamw";
    double lr = 1e-3;
    /// Patterns, and what the rate of their parameters is multiplied by. The first match counts.
    NumberMap lr_scales;
    double weight_decay = 0;
    bool decay_vectors = true;
    std::vector<std::string> no_decay;
    std::vector<double> betas = {0.9, 0.999};
    double eps = 1e-8;
    double momentum = 0;
    bool nesterov = false;
  } optimizer;

  struct Schedule {
    std::string name = "constant";
    int64_t warmup_steps = 0;
    double warmup_epochs = 0;
    double start_lr = 0;
    double final_lr = 0;
    double power = 0.9;
    std::optional<int64_t> cosine_epochs;
  } schedule;

  struct Checkpoint {
    int64_t every_steps = 500;
    double every_s = 240;
    int64_t keep = 3;
  } checkpoint;

  struct Distributed {
    std::string backend = "auto";
    std::optional<double> timeout_s;
    double bucket_mb = 25;
    std::string compression = "none";
    std::optional<bool> broadcast_buffers;
  } distributed;
};

}  // namespace lockstep::trainer
