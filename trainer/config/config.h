#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::trainer {

/// A checked configuration. docs/config.md says what each key means.
struct Config {
  using Path = std::filesystem::path;

  int64_t seed = 0;
  Path output = "runs/default";
  std::string task = "classify";

  struct Model {
    std::string name;
    Path weights;
    bool weights_ema = false;
    std::optional<std::string> weights_key;
    std::optional<std::string> weights_prefix;
    std::optional<int64_t> num_classes;
    std::string dtype = "fp32";
    std::vector<std::string> freeze;
    bool sync_batch_norm = false;

    std::optional<std::string> family;
    std::optional<int64_t> width;
    std::optional<std::vector<int64_t>> depths;
    std::optional<int64_t> d_state;
    std::optional<double> ssm_ratio;
    std::optional<double> mlp_ratio;
    std::optional<double> drop_path;

    std::vector<int64_t> hidden = {256, 256};
    double dropout = 0;

    std::optional<int64_t> lora_rank;
    std::optional<double> lora_alpha;
    std::vector<std::string> lora_targets = {"q_proj", "v_proj"};
    bool lora_merge = false;
  } model;

  struct Data {
    std::string format = "image_folder";
    Path train;
    Path val;
    double val_fraction = 0;
    int64_t image_size = 224;
    std::string augment = "none";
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
    double label_smoothing = 0;
    double mixup = 0;
    double cutmix = 0;
    std::optional<double> ema_decay;
    bool tf32 = false;
    bool cudnn_benchmark = true;
    int64_t log_every = 10;
    int64_t trace_steps = 0;
  } train;

  struct Optimizer {
    std::string name = "adamw";
    double lr = 1e-3;
    /// Patterns, and what the rate of their parameters is multiplied by. The first match counts.
    std::vector<std::pair<std::string, double>> lr_scales;
    double weight_decay = 0;
    bool decay_vectors = true;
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
  } schedule;

  struct Checkpoint {
    int64_t every_steps = 500;
    int64_t keep = 3;
  } checkpoint;

  struct Distributed {
    std::string backend = "auto";
    std::optional<double> timeout_s;
    double bucket_mb = 25;
    std::string compression = "none";
  } distributed;

  double dpo_beta = 0.1;

  /// Where each key that was set came from: "FILE:LINE", or kCommandLine.
  std::map<std::string, std::string> origins;
  /// Every key's value as text, and those among them that a resumed run must not change.
  std::map<std::string, std::string> all;
  std::map<std::string, std::string> fixed;
  /// Lines about keys that have no effect.
  std::vector<std::string> notes;
  Path file;

  /// Throws std::invalid_argument: "FILE:LINE: key: fault".
  [[noreturn]] void refuse(const std::string& key, const std::string& fault) const;
};

inline constexpr const char* kCommandLine = "the command line";

/// The names that `model.name` may take.
struct ModelNames {
  std::vector<std::string> vmamba_presets;
  std::vector<std::string> registered = {};
};

/// Reads a file, applies overrides such as "optimizer.lr=3e-4", and checks the whole. Throws
/// std::invalid_argument with the file, the line, the key and the nearest thing that is valid.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                   const ModelNames& models);

}  // namespace lockstep::trainer
