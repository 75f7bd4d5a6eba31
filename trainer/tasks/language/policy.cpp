#include "policy.h"

#include <fmt/format.h>

#include <lockstep/core/weights.h>
#include <lockstep/io/file.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

// `first`, and `second` for the names that it lacks.
nn::Weights either(nn::Weights first, nn::Weights second) {
  return [first = std::move(first), second = std::move(second)](const std::string& name) {
    at::Tensor value = first(name);
    return value.defined() ? value : second(name);
  };
}

// For the model's adapters, or with the suffix "_start" for their frozen copies.
nn::Weights weights_of(const PeftAdapter& adapter, const std::string& suffix = {}) {
  return [adapter, ending = suffix + ".weight"](const std::string& name) {
    const std::string stored =
        name.substr(0, name.size() - std::min(name.size(), ending.size())) + ".weight";
    const bool is_there = name.ends_with(ending) && adapter.tensors.contains(stored);
    return is_there ? adapter.tensors.at(stored).read() : at::Tensor();
  };
}

fs::path base_of(const Config& config, const PeftAdapter& adapter) {
  const io::Json name = adapter.config.value("base_model_name_or_path", io::Json());
  if (name.is_string() && io::is_there(fs::path(name) / "config.json")) return name;
  config.refuse("model.weights", fmt::format("the adapter's base model {} is no folder here. Name "
                                             "that model's folder in this key, and "
                                             "{} in model.adapter.",
                                             io::to_text(name), adapter.folder.string()));
}

models::Lora adapt(const Config& config, torch::nn::Module& model,
                   const models::LoraOptions& options, const char* blamed) {
  try {
    return {model, options};
  } catch (const std::invalid_argument& error) {
    config.refuse(blamed, error.what());
  }
}

}  // namespace

void Policy::declare(Keys& keys) {
  keys.add("model.name", &name_).one_of({"causal_lm"}).fixed().saved_with_weights();
  keys.add("model.adapter", &adapter_path_).input();
  keys.add("model.lora.rank", &rank_).at_least(1).at_most(4096).fixed().saved_with_weights();
  keys.add("model.lora.alpha", &alpha_).above(0).fixed().saved_with_weights();
  keys.add("model.lora.targets", &targets_).fixed().saved_with_weights();
  keys.add("model.lora.dropout", &dropout_).at_least(0).below(1);
  keys.add("model.lora.merge", &merges_);
  keys.add("data.min_pixels", &min_pixels_).at_least(1).at_most(1 << 26).saved_with_weights();
  keys.add("data.max_pixels", &max_pixels_).at_least(1).at_most(1 << 26).saved_with_weights();
}

// `model.weights` is a model or an adapter. Returns the base model if it is the latter.
std::optional<fs::path> Policy::find_start(Context& context) {
  const auto& weights = context.config().get<std::optional<fs::path>>("model.weights");
  if (!adapter_path_.empty()) start_.emplace(adapter_path_);
  std::error_code absent;
  if (start_ && context.trains() &&
      fs::equivalent(adapter_path_, context.config().get<fs::path>("output"), absent))
    context.config().refuse("output",
                            "training there would replace the starting weights in model.adapter. "
                            "Choose another output.");
  if (!weights) return start_ ? std::optional(base_of(context.config(), *start_)) : std::nullopt;
  if (io::is_there(*weights / "config.json") || !io::is_there(*weights / kAdapterConfig)) return {};
  if (start_)
    context.config().refuse("model.adapter",
                            "model.weights is an adapter too. Name its base model there.");
  return base_of(context.config(), start_.emplace(context.starting_weights()));
}

// Weights that were trained against a reference name it, and `eval` scores them against that one.
void Policy::recall_reference(Context& context, Sources& sources) {
  auto& [base, whole, trained] = sources;
  const auto& named = context.config().get<std::optional<fs::path>>("model.weights");
  const bool are_named = !whole && !trained;
  if (are_named && !start_ && !named) return;
  const std::optional<PeftAdapter>& adapter = are_named ? start_ : trained;
  const fs::path scored = adapter ? adapter->folder / kAdapterWeights
                                  : whole.value_or(named.value_or("") / kWholeWeights);
  io::Metadata metadata = metadata_of(scored);
  const fs::path model = metadata["reference_model"];
  const fs::path first = metadata["reference_adapter"];
  std::optional<PeftAdapter> start;
  if (!first.empty() && io::is_there(first / kAdapterWeights)) start.emplace(first);
  const bool has_model = !model.empty() && (adapter || io::is_there(model / "config.json"));
  const bool has_start = first.empty() || (start && start->checksum == metadata["started_from"]);
  if (!are_named) {
    // What the config names goes first, since the files may have moved.
    if (!base && !named && has_model && !adapter) base = model;
    if (!start_ && !has_start) {
      context.config().refuse(
          "model.adapter",
          fmt::format("the reference of these weights was the adapter in {}, which is gone or has "
                      "changed. Name its folder here.",
                      first.string()));
    }
    if (!start_) start_ = start;
  } else if (has_model && has_start) {
    if (adapter) trained = adapter;
    if (!adapter) std::tie(whole, base) = std::pair(scored, model);
    start_ = start;
  } else {
    context.note(
        "warning: no other reference was found for these weights, so they are their own. To "
        "compare them with the start of a run, name that start in the config and that run in "
        "`output`.");
  }
}

void Policy::find_folder(Context& context, const std::optional<fs::path>& base,
                         bool needs_weights) {
  const auto& start = context.config().get<std::optional<fs::path>>("model.weights");
  const auto& output = context.config().get<fs::path>("output");
  for (const fs::path& folder : {output / kCopyOfCompanions, output, start.value_or(output)}) {
    if (!needs_weights && folder_.empty() && io::is_there(folder / "config.json")) folder_ = folder;
  }
  if (folder_.empty() && !base && !start)
    context.config().refuse("model.weights", "causal_lm needs the folder of a Hugging Face model.");
  if (folder_.empty()) folder_ = base ? *base : context.starting_weights();
  tokenizer_ = start_ && has_tokenizer(start_->folder) ? start_->folder : folder_;
}

void Policy::build(Context& context) {
  models::CausalLmOptions options = models::read_causal_lm_config(folder_);
  if (!options.tied_embeddings &&
      read_object(folder_ / "config.json").value("tie_word_embeddings", io::Json()) == true)
    context.note(
        "warning: the config ties the embeddings, but the weights have a head that differs. They "
        "stay apart, as in transformers.");
  if (options.vision) {
    options.vision->max_pixels = max_pixels_.value_or(options.vision->max_pixels);
    options.vision->min_pixels =
        min_pixels_.value_or(std::min(options.vision->min_pixels, options.vision->max_pixels));
    if (options.vision->min_pixels > options.vision->max_pixels)
      context.config().refuse("data.min_pixels", "it is above data.max_pixels.");
  }
  model_ = models::CausalLm(options);
  // A checkpoint will replace these, and random ones would take minutes to draw.
  weights_ = [parameters = model_->named_parameters()](const std::string& name) {
    return parameters.contains(name) ? at::zeros({}).expand(parameters[name].sizes())
                                     : at::Tensor();
  };
}

void Policy::open(Context& context, bool needs_reference, Task& task) {
  context_ = &context;
  has_reference_ = needs_reference;
  const Config& config = context.config();
  Sources sources{find_start(context)};
  auto& [base, whole, trained] = sources;
  // Any of LoRA's settings asks for LoRA.
  bool adapts = start_ || rank_ || alpha_ || dropout_ || config.is_set("model.lora.targets");
  const bool only_merges = context.command() == Command::merge;
  // An adapter that is named goes before the output's weights, unless those were trained from it.
  const auto trained_weights = [&](const char* file) {
    const fs::path path = config.get<fs::path>("output") / file;
    const bool is_other = !context.trains() && !adapter_path_.empty() &&
                          metadata_of(path)["started_from"] != start_->checksum;
    return is_other ? std::nullopt : context.trained_weights(file);
  };
  if (!only_merges && (!adapts || merges_)) whole = trained_weights(kWholeWeights);
  if (const auto file = whole ? std::nullopt : trained_weights(kAdapterWeights))
    trained.emplace(file->parent_path());
  if (only_merges && !trained && !start_)
    config.refuse("model.adapter", "there is no adapter to merge. Name its folder here.");
  if (!whole && !trained && !only_merges) whole = trained_weights(kWholeWeights);
  if (needs_reference && context.command() == Command::eval) recall_reference(context, sources);
  if (trained && !base && !config.is_set("model.weights")) base = base_of(config, *trained);
  adapts = !whole && (adapts || trained);

  saves_adapter_ = adapts && !merges_ && !only_merges;
  task.outputs = {saves_adapter_ ? kAdapterWeights : kWholeWeights,
                  saves_adapter_ ? kAdapterConfig : "config.json"};
  std::ranges::copy(companion_files(), std::back_inserter(task.outputs));

  const bool needs_base = needs_reference || adapts || (!whole && !context.resumes());
  find_folder(context, base, needs_base);
  if (trained && has_tokenizer(trained->folder)) tokenizer_ = trained->folder;
  if (whole && has_tokenizer(whole->parent_path())) tokenizer_ = whole->parent_path();
  // Without a config, a model that is stored in bf16 should not take twice that on a GPU.
  const io::Json stored = read_object(folder_ / "config.json");
  const bool keeps_dtype =
      (only_merges || context.command() == Command::generate) && !config.is_set("model.dtype") &&
      context.group().device().is_cuda() &&
      stored.value("dtype", stored.value("torch_dtype", io::Json())) == "bfloat16";
  dtype_ = keeps_dtype ? at::kBFloat16 : context.dtype();
  const nn::WithoutStorage later(dtype_);
  build(context);
  task.model = model_.ptr();
  if (needs_base) {
    if (!whole) context.note(fmt::format("Weights from {}.", folder_.string()));
    const io::TensorFile file = models::open_causal_lm_weights(folder_);
    has_nested_names_ = file.metadata.contains("renamed");
    weights_ = match_weights(*model_, file).weights;
  }
  if (needs_reference && !adapts) add_reference(task, weights_);
  if (whole)
    weights_ = match_weights(*model_, models::open_causal_lm_weights(whole->parent_path())).weights;
  if (!adapts) return;
  add_adapters(context, trained, needs_reference);
  task.adapters = {"*.lora_*"};
}

models::LoraOptions Policy::lora_options(const std::optional<PeftAdapter>& adapter) const {
  models::LoraOptions options =
      adapter ? adapter->options : models::LoraOptions{rank_.value_or(8), 8, targets_};
  options.alpha = alpha_.value_or(options.alpha);
  options.dropout = dropout_.value_or(options.dropout);
  return options;
}

void Policy::add_adapters(Context& context, const std::optional<PeftAdapter>& trained,
                          bool needs_reference) {
  const Config& config = context.config();
  const std::optional<PeftAdapter>& source = trained ? trained : start_;
  models::LoraOptions options = lora_options(source);
  options.keeps_start = start_ && needs_reference;
  // An adapter goes on in its own shape. Targets that are set as well have to come to the same.
  const bool compares = source && context.trains() && config.is_set("model.lora.targets");
  if (compares) options.targets = targets_;
  if (options.targets.empty())
    config.refuse("model.lora.targets", "name a layer, as in [q_proj, v_proj].");
  lora_ =
      adapt(config, *model_, options, source && !compares ? "model.adapter" : "model.lora.targets");
  if (start_) weights_ = either(weights_of(*start_, "_start"), weights_);
  if (!source) {
    weights_ = either(weights_, nn::seeded_weights(*model_, context.seed()));
    return;
  }

  const auto refuse_other_shape = [&](const char* key) {
    config.refuse(
        key,
        fmt::format(
            "the adapter in {} has rank {} on {} layers. Leave this key out, or first fold that "
            "adapter into its model with `trainer merge`.",
            source->folder.string(), options.rank, source->options.targets.size()));
  };
  if (rank_.value_or(options.rank) != options.rank) refuse_other_shape("model.lora.rank");
  const auto is_adapted = [&](const std::string& layer) { return lora_->layers().contains(layer); };
  if (lora_->layers().size() != source->options.targets.size() ||
      !std::ranges::all_of(source->options.targets, is_adapted))
    refuse_other_shape("model.lora.targets");
  if (options.alpha != source->options.alpha) {
    context.note(fmt::format("model.lora.alpha is {}, but the adapter in {} has {}.", options.alpha,
                             source->folder.string(), source->options.alpha));
  }
  if (!trained) context.note(fmt::format("The adapter is from {}.", source->folder.string()));
  weights_ = either(weights_of(*source), weights_);
}

void Policy::add_reference(Task& task, const nn::Weights& base) {
  reference_ = models::CausalLm(model_->options());
  task.reference = reference_.ptr();
  task.reference_weights = base;
  if (!start_) return;
  adapt(context_->config(), *reference_, lora_options(start_), "model.adapter");
  task.reference_weights = either(weights_of(*start_), base);
}

at::Tensor Policy::reference_log_probs(const models::Sequences& sequences, const at::Tensor& labels,
                                       double temperature) const {
  const at::NoGradGuard no_grad;
  const Scope as_started = lora_ ? lora_->as_started() : nullptr;
  return (lora_ ? model_ : reference_).ptr()->log_probs(sequences, labels, temperature);
}

}  // namespace lockstep::trainer::language
