#include "run_context.h"

#include <fmt/format.h>

#include <lockstep/io/json.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/parameters.h>
#include <lockstep/trainer/run/samples.h>
#include <lockstep/trainer/run/split.h>

namespace lockstep::trainer {
namespace {

at::ScalarType dtype_named(const std::string& name) {
  if (name == "fp16") return at::kHalf;
  if (name == "fp64") return at::kDouble;
  return name == "bf16" ? at::kBFloat16 : at::kFloat;
}

Sharding sharding_named(const std::string& name, Backend backend) {
  if (name == "full") return Sharding::full;
  return name == "none" || (name == "auto" && backend == Backend::nccl) ? Sharding::none
                                                                        : Sharding::optimizer;
}

// This hook is how LibTorch tells, without CUDA's headers, whether the current GPU has compute
// capability 8.0. It says no for all GPUs if cuDNN is missing.
bool lacks_bf16(c10::Device device) {
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  return device.is_cuda() && cuda.hasCuDNN() && !cuda.supportsBFloat16ConvolutionWithCuDNNv8();
}

}  // namespace

RunContext::RunContext(ProcessGroup group, JobDefinition& job, Command command)
    : group_(std::move(group)),
      job(job),
      settings(job.settings),
      task(job.take_task()),
      command_(command),
      notes_(job.config.notes()) {
  const Scope slow = group_.slow_section("opening the data and building the model");
  newest_checkpoint_ =
      group_.reduce(group_.rank() == 0 ? newest_checkpoint_in(settings.output) : 0, Reduce::max);
  // The notes are printed even if the setup throws, because they may explain the error.
  const Scope print_notes(nullptr, [this](void*) {
    for (const std::string& note : notes_) say(note);
    is_set_up_ = true;
  });
  group_.together([&] { set_up_task(); });
  check_same_everywhere();
  if (trains() && !resumes() && task->val) on_rank_zero([&] { note_shared_samples(); });
}

void RunContext::set_up_task() {
  if (!task->commands.contains(command_))
    config().refuse("task",
                    "it has no such command. generate and merge go with sft, dpo and grpo.");
  for (const auto& [key, value] : {std::pair{"model.dtype", settings.model.dtype},
                                   std::pair{"train.precision", settings.train.precision}}) {
    if (value == "bf16" && lacks_bf16(group_.device()))
      config().refuse(key,
                      "this GPU has no bf16, which needs compute capability 8.0. Set "
                      "model.dtype=fp32, and train.precision to fp16 or fp32.");
  }
  const bool reads_val = command_ == Command::eval || command_ == Command::predict;
  if (trains() && train_path().empty())
    config().refuse("data.train", "it is not set. Name the training data.");
  const auto refuse_without_val = [&] {
    config().refuse("data.val", "it is not set. Name the data to read.");
  };
  if (reads_val && val_path().empty() && train_path().empty()) refuse_without_val();
  torch::manual_seed(seed());
  task->setup(*this);
  if (!task->model || (trains() && !task->train))
    throw std::logic_error("a task's setup must set `model`, and for training `train`.");
  if (!trains() && command_ != Command::merge && !task->val) refuse_without_val();
  if (!trains()) task->train.reset();
  for (const auto& [key, dataset] :
       {std::pair{"data.train", task->train}, std::pair{"data.val", task->val}}) {
    if (!dataset) continue;
    if (dataset->size() == 0) config().refuse(key, "it holds no samples.");
    data_facts_[key] =
        fmt::format("{} samples with checksum {:x}", dataset->size(), dataset->fingerprint());
  }
  // Samples that are to be predicted have no labels, and so another checksum.
  if (split_redrawn_for_ && (trains() || command_ == Command::eval))
    check_redrawn_split(config(), data_facts_, *split_redrawn_for_);
  if (trains() && steps_per_epoch() == 0) {
    config().refuse(
        "train.drop_last",
        fmt::format(
            "it drops all {} samples, which are fewer than a batch. Lower train.batch_size.",
            task->train->size()));
  }
  weights = task->weights(*this);
  // With values to fill in, the model is moved to the device one tensor at a time.
  if (!weights) weights = [](const std::string&) { return at::Tensor(); };
  prepare_parameters(*this);
  if (settings.train.activation_checkpointing) checkpoint_activations(*task->model);
}

// Hosts have file systems of their own, and may hold other versions of the same paths.
void RunContext::check_same_everywhere() const {
  KeyTexts own = config().all();
  for (const char* key : {"model.weights", "data.workers", "data.train", "data.val"})
    own.erase(key);
  own.insert(data_facts_.begin(), data_facts_.end());
  const std::vector<std::string> all = group_.all_gather(io::to_text(io::Json(own)));
  const auto other =
      std::ranges::find_if(all, [&](const std::string& text) { return text != all[0]; });
  if (other == all.end()) return;
  group_.together([&] {
    const io::Json here = io::parse_json(all[0]);
    const io::Json there = io::parse_json(*other);
    const std::string key = io::Json::diff(here, there)[0]["path"].get<std::string>().substr(1);
    throw std::invalid_argument(fmt::format(
        "{} is {} on rank {} but {} on rank 0. Give every host the same config and the same files.",
        key, there.value(key, kUnset), other - all.begin(), here.value(key, kUnset)));
  });
}

void RunContext::note_shared_samples() {
  const bool are_the_same =
      !val_path().empty() && val_path() == train_path() && task->val->size() == task->train->size();
  const int64_t shared =
      are_the_same ? task->val->size()
                   : count_shared_samples(*task->train, *task->val, command_ == Command::check);
  if (shared == 0) return;
  note(fmt::format("warning: {} of the {} validation samples are in the training data too.", shared,
                   task->val->size()));
}

StoredWeights RunContext::weights_of_split() const {
  if (took_trained_) return StoredWeights::read(weights_path_);
  const auto named = config().named_paths();
  const auto adapter = named.find("model.adapter");
  return adapter != named.end() ? StoredWeights::read(*adapter->second.begin())
                                : job.stored_weights;
}

std::vector<bool> RunContext::hold_out(int64_t samples, double fraction,
                                       const Split::LotOf& lot_of) {
  Split split(*this, samples, fraction, lot_of);
  if (job.stored_run) {
    split.recall(*job.stored_run);
  } else if (trains()) {
    split.begin(weights_of_split());
  } else {
    split.recall(weights_of_split());
  }
  split_redrawn_for_ = split.redrawn_for();
  job.config.save_too(kHeldOut, split.record());
  return split.is_held_out();
}

void RunContext::depends_on(const std::string& key, std::vector<std::filesystem::path> files) {
  if (group_.rank() == 0) std::ranges::move(files, std::back_inserter(further_files_[key]));
}

at::ScalarType RunContext::dtype() const { return dtype_named(settings.model.dtype); }
at::ScalarType RunContext::precision() const { return dtype_named(settings.train.precision); }

std::optional<std::filesystem::path> RunContext::trained_weights(const std::string& file) {
  auto path = job.trained_weights(command_, file);
  if (!path) return {};
  took_trained_ = true;
  weights_path_ = *path;
  note(fmt::format("Weights from {}.", path->string()));
  return path;
}

std::filesystem::path RunContext::starting_weights() {
  if (!settings.model.weights)
    config().refuse("model.weights", "it is not set. Name the weights to start from.");
  config().require("model.weights", *settings.model.weights);
  if (!took_trained_) weights_path_ = *settings.model.weights;
  return *settings.model.weights;
}

std::optional<io::TensorFile> RunContext::open_weights() {
  if (const auto trained = trained_weights("model.safetensors")) return io::open_weights(*trained);
  const Settings::Model& model = settings.model;
  if ((resumes() && task->adapters.empty()) || (trains() && !model.weights)) return {};
  if (!model.weights) {
    config().refuse(
        "model.weights",
        fmt::format("it is not set, and there is no {}. Train first, or name some weights.",
                    (settings.output / "model.safetensors").string()));
  }
  note(fmt::format("Weights from {}.", starting_weights().string()));
  return io::open_weights(*model.weights, {.key = model.weights_key.value_or(""),
                                           .prefix = model.weights_prefix.value_or(""),
                                           .ema = model.weights_ema});
}

void RunContext::note(const std::string& line) {
  if (std::ranges::count(notes_, line) > 0) return;
  notes_.push_back(line);
  if (is_set_up_) say(line);
}

DistributedDataParallel RunContext::place_model() {
  at::globalContext().setAllowTF32CuBLAS(settings.train.tf32);
  at::globalContext().setAllowTF32CuDNN(settings.train.tf32);
  at::globalContext().setBenchmarkCuDNN(settings.train.cudnn_benchmark &&
                                        !settings.train.deterministic);
  if (settings.train.deterministic) {
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    // Filling each new tensor costs a kernel, and only helps a program that reads it unwritten.
    at::globalContext().setDeterministicFillUninitializedMemory(false);
  }
  DataParallelOptions options{
      .sharding = sharding_named(settings.train.sharding, group_.backend()),
      .bucket_bytes = static_cast<int64_t>(std::ceil(settings.distributed.bucket_mb * (1 << 20))),
      .weights = weights,
      .broadcast_buffers = settings.distributed.broadcast_buffers,
      .sync_batch_norm = false};
  if (settings.distributed.compression == "bf16") options.compression = at::kBFloat16;
  set_training(true);
  // Unlike the option, this also applies to a single rank, so that any number gives one result.
  if (settings.model.sync_batch_norm)
    group_.together([&] { synchronize_batch_norm(group_, *task->model); });
  DistributedDataParallel ddp(group_, *task->model, options);
  if (task->reference) {
    task->reference->eval();
    for (const at::Tensor& parameter : task->reference->parameters())
      parameter.set_requires_grad(false);
    if (!task->reference_weights) task->reference->to(group_.device());
    reference_.emplace(group_, *task->reference,
                       DataParallelOptions{.sharding = options.sharding,
                                           .weights = task->reference_weights,
                                           .sync_batch_norm = false});
  }
  return ddp;
}

void RunContext::set_training(bool training) const {
  task->model->train(training);
  if (!settings.model.freeze_batch_norm) return;
  for (torch::nn::Module* layer : nn::detail::batch_norms_of(*task->model)) layer->eval();
}

void RunContext::on_rank_zero(const std::function<void()>& work) const {
  const Scope slow =
      group_.slow_section("rank 0's work on the files in " + std::string(settings.output));
  group_.together(group_.rank() == 0 ? work : [] {});
}

void RunContext::say(const std::string& line) const {
  if (group_.rank() == 0) job.terminal.say(line);
}

int64_t RunContext::steps_per_epoch() const {
  const int64_t batch = settings.train.batch_size;
  return (task->train->size() + (settings.train.drop_last ? 0 : batch - 1)) / batch;
}

int64_t RunContext::total_steps() const {
  return settings.train.max_steps.value_or(settings.train.epochs * steps_per_epoch());
}

}  // namespace lockstep::trainer
