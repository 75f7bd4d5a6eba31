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

bool is_same(const fs::path& one, const fs::path& other) {
  std::error_code absent;
  return fs::equivalent(one, other, absent);
}

// Saved weights name other folders by a path from their own. It is empty if there is none.
fs::path named_in(io::Metadata metadata, const char* key, const fs::path& folder) {
  return metadata[key].empty() ? fs::path() : fs::proximate(folder / metadata[key]);
}

// As in transformers, a model beside the adapter goes before the one that its config names.
fs::path base_of(const Config& config, const PeftAdapter& adapter) {
  const io::Json name = adapter.config.value("base_model_name_or_path", io::Json());
  for (const fs::path& folder :
       {adapter.folder, named_in(adapter.metadata, "base_model", adapter.folder),
        fs::path(name.is_string() ? name.get<std::string>() : "")}) {
    if (!folder.empty() && has_whole_model(folder)) return folder;
  }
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
  keys.add("model.lora.check_base", &checks_base_);
  keys.add("data.min_pixels", &min_pixels_).at_least(1).at_most(1 << 26).saved_with_weights();
  keys.add("data.max_pixels", &max_pixels_).at_least(1).at_most(1 << 26).saved_with_weights();
}

// `model.weights` is a model, an adapter or both. Returns the base model if it has an adapter.
std::optional<fs::path> Policy::find_start(Context& context) {
  const auto& weights = context.config().get<std::optional<fs::path>>("model.weights");
  const auto& output = context.config().get<fs::path>("output");
  if (!adapter_path_.empty()) start_.emplace(adapter_path_);
  if (start_ && context.trains() && is_same(adapter_path_, output))
    context.config().refuse("output",
                            "training there would replace the starting weights in model.adapter. "
                            "Choose another output.");
  if (!weights) return start_ ? std::optional(base_of(context.config(), *start_)) : std::nullopt;
  // A run that has saved its adapter beside its base did not start from that adapter.
  const bool is_own = context.resumes() && is_same(*weights, output) && has_whole_model(output);
  if (is_own || !io::is_there(*weights / kAdapterConfig)) return {};
  if (start_ && !is_same(adapter_path_, *weights))
    context.config().refuse("model.adapter",
                            "model.weights has an adapter too. Name only the base model there.");
  return base_of(context.config(), start_.emplace(context.starting_weights()));
}

// Weights that were trained against a reference name it, and `eval` scores them against that one.
void Policy::recall_reference(Context& context) {
  auto& [base, whole, trained] = sources_;
  const auto& named = context.config().get<std::optional<fs::path>>("model.weights");
  const bool are_named = !whole && !trained;
  if (are_named && !start_ && !named) return;
  const std::optional<PeftAdapter> adapter = are_named ? start_ : trained;
  const fs::path scored = adapter ? adapter->folder / kAdapterWeights
                                  : whole.value_or(named.value_or("") / kWholeWeights);
  io::Metadata metadata = metadata_of(scored);
  const fs::path model = named_in(metadata, "reference_model", scored.parent_path());
  const fs::path first = named_in(metadata, "reference_adapter", scored.parent_path());
  if (model.empty()) return;
  if (are_named) {
    trained = adapter;
    if (!adapter) whole = scored;
    start_.reset();
  }
  // What the config names goes first, since the files may have moved.
  if (!adapter && !base && (!named || is_same(*named, scored.parent_path()))) {
    if (!has_whole_model(model)) {
      context.config().refuse(
          "model.weights",
          fmt::format("the reference of these weights was {}, which is gone. Name its folder in "
                      "this key of the config file, and {} in output.",
                      model.string(), scored.parent_path().string()));
    }
    base = model;
  }
  if (!start_ && !first.empty() && io::is_there(first / kAdapterConfig)) start_.emplace(first);
  if ((start_ ? start_->checksum : "") == metadata["started_from"]) return;
  context.config().refuse(
      first.empty() ? "model.weights" : "model.adapter",
      first.empty() ? "the reference of these weights had no adapter. Name only its model here."
                    : fmt::format("the reference of these weights was the adapter in {}, which is "
                                  "gone or has changed. Name its folder here, and {} in output.",
                                  first.string(), scored.parent_path().string()));
}

void Policy::check_reference_is_another() const {
  const auto& [base, whole, trained] = sources_;
  if (trained || (whole && !is_same(whole->parent_path(), folder_))) return;
  context_->config().refuse(
      "model.weights",
      "these weights would be their own reference, which always gives a loss of ln 2. Name the "
      "reference in this key of the config file, and the folder of the weights to score in "
      "output.");
}

// Only weights that lockstep has saved know the fingerprint of their base.
void Policy::check_base() const {
  const auto& [base, whole, trained] = sources_;
  const std::optional<PeftAdapter>& adapter = trained ? trained : start_;
  if (!whole && (!adapter || !checks_base_)) return;
  const std::string expected =
      (whole ? metadata_of(*whole) : io::Metadata(adapter->metadata))["base_fingerprint"];
  if (expected.empty() || expected == base_fingerprint_) return;
  context_->config().refuse(
      "model.weights",
      whole ? fmt::format("{} was trained against another reference than the one in {}. Name that "
                          "reference here.",
                          whole->string(), folder_.string())
            : fmt::format("the adapter in {} was trained on another base model than the one in {}. "
                          "Name that model here, or set model.lora.check_base=false.",
                          adapter->folder.string(), folder_.string()));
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

void Policy::check_config(Context& context) const {
  io::JsonFields whole(folder_ / "config.json", "");
  if (!model_->options().tied_embeddings && whole.get<bool>("tie_word_embeddings", false))
    context.note(
        "warning: the config ties the embeddings, but the weights have a head that differs. They "
        "stay apart, as in transformers.");
  io::JsonFields text = whole.has("text_config") ? whole.inner("text_config") : whole;
  if (context.trains() && needs_.dropout && text.get<double>("attention_dropout", 0) != 0)
    text.refuse("lockstep cannot train with \"attention_dropout\". Set it to 0 in this file.");
}

void Policy::build(Context& context) {
  models::CausalLmOptions options = models::read_causal_lm_config(folder_);
  if (options.vision) {
    if (tokenizer_ != folder_) models::read_image_processor(tokenizer_, *options.vision);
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

void Policy::open(Context& context, const Needs& needs, Task& task) {
  context_ = &context;
  needs_ = needs;
  const Config& config = context.config();
  const auto& output = config.get<fs::path>("output");
  auto& [base, whole, trained] = sources_;
  base = find_start(context);
  // Any of LoRA's settings asks for LoRA.
  bool adapts = start_ || rank_ || alpha_ || dropout_ || config.is_set("model.lora.targets");
  const bool only_merges = context.command() == Command::merge;
  // An adapter that is named goes before the output's weights, unless those were trained from it.
  const auto trained_weights = [&](const char* file) {
    const fs::path path = output / file;
    const bool is_other = !context.trains() && !adapter_path_.empty() &&
                          metadata_of(path)["started_from"] != start_->checksum;
    return is_other ? std::nullopt : context.trained_weights(file);
  };
  if (!only_merges && (!adapts || merges_) && !io::is_there(output / kAdapterConfig))
    whole = trained_weights(kWholeWeights);
  if (const auto file = whole ? std::nullopt : trained_weights(kAdapterWeights))
    trained.emplace(file->parent_path());
  if (only_merges && !trained && !start_)
    config.refuse("model.adapter", "there is no adapter to merge. Name its folder here.");
  if (!whole && !trained && !only_merges) whole = trained_weights(kWholeWeights);
  if (trained && start_ && is_same(trained->folder, start_->folder)) start_.reset();
  const bool recalls = needs.reference && context.command() == Command::eval;
  if (recalls) recall_reference(context);
  if (trained && !base && !config.is_set("model.weights")) base = base_of(config, *trained);
  adapts = !whole && (adapts || trained);

  saves_adapter_ = adapts && !merges_ && !only_merges;
  task.outputs = {saves_adapter_ ? kAdapterWeights : kWholeWeights,
                  saves_adapter_ ? kAdapterConfig : "config.json"};
  std::ranges::copy(companion_files(), std::back_inserter(task.outputs));
  task.outputs.emplace_back(kNamedTemplates);

  const bool needs_base = needs.reference || adapts || (!whole && !context.resumes());
  find_folder(context, base, needs_base);
  if (recalls && needs.other_reference) check_reference_is_another();
  if (trained && has_tokenizer(trained->folder)) tokenizer_ = trained->folder;
  if (whole && has_tokenizer(whole->parent_path())) tokenizer_ = whole->parent_path();
  // Without a config, a model that is stored in bf16 should not take twice that on a GPU.
  const io::Json stored = io::read_json_object(folder_ / "config.json");
  const bool keeps_dtype =
      (only_merges || context.command() == Command::generate) && !config.is_set("model.dtype") &&
      context.group().device().is_cuda() &&
      stored.value("dtype", stored.value("torch_dtype", io::Json())) == "bfloat16";
  dtype_ = keeps_dtype ? at::kBFloat16 : context.dtype();
  const nn::WithoutStorage later(dtype_);
  build(context);
  check_config(context);
  task.model = model_.ptr();
  if (needs_base) {
    if (!whole) context.note(fmt::format("Weights from {}.", folder_.string()));
    const io::TensorFile file = models::open_causal_lm_weights(folder_);
    has_nested_names_ = file.metadata.contains("renamed");
    weights_ = match_weights(*model_, file).weights;
  }
  if (needs.reference || adapts) {
    base_fingerprint_ = fingerprint_of_model(folder_, model_->options().tied_embeddings);
    check_base();
  }
  if (needs.reference && !adapts) add_reference(task, weights_);
  if (whole)
    weights_ = match_weights(*model_, models::open_causal_lm_weights(whole->parent_path())).weights;
  if (!adapts) return;
  add_adapters(context);
  task.adapters = {"*.lora_*"};
}

models::LoraOptions Policy::lora_options(const std::optional<PeftAdapter>& adapter) const {
  models::LoraOptions options =
      adapter ? adapter->options : models::LoraOptions{rank_.value_or(8), 8, targets_};
  options.alpha = alpha_.value_or(options.alpha);
  options.dropout = dropout_.value_or(options.dropout);
  return options;
}

void Policy::add_adapters(Context& context) {
  const std::optional<PeftAdapter>& trained = sources_.trained;
  const Config& config = context.config();
  const std::optional<PeftAdapter>& source = trained ? trained : start_;
  models::LoraOptions options = lora_options(source);
  options.keeps_start = start_ && needs_.reference;
  if (!needs_.dropout) options.dropout = dropout_.value_or(0);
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
    if (context.trains() && !context.resumes()) {
      config.refuse("model.lora.alpha",
                    fmt::format("the adapter in {} has an alpha of {}, and another would rescale "
                                "all that it has learnt. Leave this key out.",
                                source->folder.string(), source->options.alpha));
    }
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

fs::path Policy::generation_config() const {
  const auto& [base, whole, trained] = sources_;
  for (const fs::path& folder : {whole ? whole->parent_path() : "", trained ? trained->folder : "",
                                 start_ ? start_->folder : ""}) {
    if (!folder.empty() && io::is_there(folder / kGenerationConfig))
      return folder / kGenerationConfig;
  }
  return folder_ / kGenerationConfig;
}

std::vector<int64_t> Policy::end_tokens() const {
  std::vector<int64_t> tokens = end_tokens_in(generation_config().parent_path());
  if (tokens.empty()) tokens = end_tokens_in(folder_);
  for (const int64_t token : more_end_tokens_) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
  return tokens;
}

io::Json Policy::fingerprint() const {
  const auto& [base, whole, trained] = sources_;
  const models::CausalLmOptions& options = model_->options();
  io::Json parts{
      io::read_json_object(folder_ / "config.json"), c10::toString(dtype_),
      fingerprint_of_model(whole ? whole->parent_path() : folder_, options.tied_embeddings)};
  if (lora_)
    parts.push_back(
        {trained ? trained->checksum : (start_ ? start_->checksum : ""), lora_->scale()});
  if (const auto& o = options.vision)
    parts.push_back({o->min_pixels, o->max_pixels, o->mean, o->std});
  return parts;
}

at::Tensor Policy::reference_log_probs(const models::Sequences& sequences, const at::Tensor& labels,
                                       double temperature) const {
  const at::NoGradGuard no_grad;
  const Scope as_started = lora_ ? lora_->as_started() : nullptr;
  return (lora_ ? model_ : reference_).ptr()->log_probs(sequences, labels, temperature);
}

}  // namespace lockstep::trainer::language
