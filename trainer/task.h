#pragma once

#include <lockstep/core/archive.h>
#include <lockstep/core/metrics.h>
#include <lockstep/data/dataset.h>
#include <lockstep/export.h>
#include <lockstep/nn/module.h>
#include <lockstep/trainer/context.h>
#include <lockstep/trainer/metric.h>

namespace lockstep::trainer {

/// A step minimises Σ sum / Σ count, over all ranks and micro-batches.
struct Loss {
  at::Tensor sum;
  /// What was summed over: samples, pixels or tokens.
  int64_t count = 0;
  /// If the terms have weights, this is their sum, and takes the place of `count` as the divisor.
  std::optional<double> weight = {};
};

/// What `Task::loss` gets beside its batch.
struct Step {
  /// False in a validation.
  bool training = false;
  /// For draws of your own. It follows from the seed, the step, the rank and the micro-batch.
  uint64_t seed = 0;
  /// These are logged beside the loss. Add to the same names on every rank, with zero rows too.
  std::map<std::string, Mean>& means;
  /// From 1, and 0 in a validation.
  int64_t number = 0;
};

/// The score that tells which weights are the best.
struct Monitor {
  std::string score = "loss";
  bool higher_is_better = false;
};

/// A model, its data and its loss. The trainer adds the rest: ranks, sharding, the optimizer,
/// checkpoints and the report. Every registered task is constructed, so leave the work to `setup`.
class LOCKSTEP_API Task {
 public:
  virtual ~Task();

  virtual void declare(Keys& /*keys*/) {}

  /// Builds `model` on the CPU, and opens `train` if `context.trains()` and `val` if there is a
  /// path for it. It runs on every rank, with the same seed, and may call no collective.
  virtual void setup(Context& context) = 0;

  /// The values that the model starts with, after `setup`. By default they are those of
  /// `context.open_weights()`, and without any the model stays as it was built.
  virtual nn::Weights weights(Context& context);

  /// The batch is on this rank's device, and may have zero rows. It may call collectives, except in
  /// `trainer check`, where rank 0 alone calls it to measure its memory.
  virtual Loss loss(const data::Batch& batch, Step& step) = 0;

  /// For `trainer predict` and `trainer generate`, on each batch of this rank. It may write files
  /// into `folder`. By default it throws.
  virtual void predict(const data::Batch& batch, const std::filesystem::path& folder);
  /// Collective, after the last batch. Returns a line that says where the predictions are.
  virtual std::string finish_predictions(const ProcessGroup& group,
                                         const std::filesystem::path& folder);

  /// On rank 0, whenever training writes its report. It is for what no `Metric` shows.
  virtual void report(Report& /*report*/) const {}

  /// Collective. By default it writes model.safetensors, with that metadata.
  virtual void save(const ProcessGroup& group, const std::filesystem::path& folder,
                    const io::Metadata& metadata);
  /// For state of your own. The trainer sees to the model. It is also called before each step, for
  /// a copy to go back to after an error, so it may use no collective.
  virtual void checkpoint(Archive& /*archive*/) {}

  /// Collective. For `trainer check`: what is in the data, beyond its size.
  virtual std::string describe_data() const { return {}; }
  /// For the same: the memory that a micro-batch takes. By default it is measured.
  virtual std::optional<int64_t> activation_bytes(int64_t /*rows*/) const { return {}; }

  /// Set these two in the constructor: the task's commands, and its own defaults for the trainer's
  /// keys, such as "optimizer.lr=1e-6".
  std::set<Command> commands = {Command::train, Command::eval, Command::predict, Command::check};
  std::vector<std::string> defaults;

  std::shared_ptr<torch::nn::Module> model;
  std::shared_ptr<data::Dataset> train;
  std::shared_ptr<data::Dataset> val;
  std::vector<std::shared_ptr<Metric>> metrics;
  /// Collective. If it is set, it gets this rank's whole share of each step, in a validation too,
  /// and makes the micro-batches for `loss`. It has to make as many on every rank, and at least
  /// one.
  std::function<std::vector<data::Batch>(const data::Batch& share, Step& step)> make_micro_batches;
  /// The config's `train.monitor` goes before it.
  Monitor monitor;
  /// What `Loss::count` counts.
  std::string unit = "samples";
  /// Scores that say nothing for this data. They are logged, but left out of the report.
  std::set<std::string> unreported;

  /// The files that `save` writes. Those of an earlier run are moved aside before they are
  /// replaced.
  std::vector<std::string> outputs = {"model.safetensors"};
  /// If set, checkpoints hold only the buffers, and the parameters that fit these patterns. A
  /// resume then takes the rest from `weights` again, and refuses other values.
  std::vector<std::string> adapters;
  /// A second model, which is frozen, put on the device and sharded as the first is.
  std::shared_ptr<torch::nn::Module> reference;
  nn::Weights reference_weights;
};

}  // namespace lockstep::trainer
