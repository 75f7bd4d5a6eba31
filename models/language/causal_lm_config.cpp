// What a Hugging Face folder says about its model.
#include <fmt/format.h>

#include <lockstep/io/json_fields.h>
#include <lockstep/models/causal_lm.h>

namespace lockstep::models {
namespace {

namespace fs = std::filesystem;
using io::JsonFields;

JsonFields open_fields(const fs::path& path) { return {path, "Use a model without that."}; }

int64_t read_size(JsonFields& config, const char* key, std::optional<int64_t> fallback = {}) {
  const auto value = config.get<int64_t>(key, fallback);
  if (config.has(key) && (value < 1 || value > (1 << 24)))
    config.refuse(fmt::format("\"{}\" is {}. It must be from 1 to 2^24.", key, value));
  return value;
}

// What any of transformers' configs may hold, at the top or nested.
void finish_config(JsonFields& config) {
  for (const char* key : {"quantization_config", "auto_map"}) config.allow(key, {});
  for (const char* key : {"is_encoder_decoder", "add_cross_attention", "rope_interleaved"})
    config.allow(key, {false});
  config.allow("is_causal", {true});
  config.allow("pruned_heads", {io::Json::object()});
  // How the weights were made and stored. Their names and shapes are checked on loading.
  config.harmless({"architectures", "model_type", "name_or_path", "dtype", "torch_dtype",
                   "initializer_range", "tie_word_embeddings", "is_llama_config", "unsloth_fixed",
                   "transformers.js_config", "model_name"});
  // How transformers runs the same maths, and what it returns.
  config.harmless({"attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing",
                   "pretraining_tp", "use_cache", "torchscript", "use_bfloat16", "tf_legacy_loss",
                   "return_dict", "output_attentions", "output_hidden_states", "is_decoder",
                   "tie_encoder_decoder"});
  // Other heads, and tokens that the model treats like any other.
  config.harmless({"id2label", "label2id", "num_labels", "problem_type", "finetuning_task",
                   "tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id",
                   "sep_token_id", "unk_token_id", "image_token_id", "video_token_id",
                   "vision_token_id", "vision_start_token_id", "vision_end_token_id"});
  // Settings for generation, which older versions kept here. They are no part of the model.
  config.harmless({"max_length",
                   "min_length",
                   "do_sample",
                   "early_stopping",
                   "num_beams",
                   "num_beam_groups",
                   "diversity_penalty",
                   "temperature",
                   "top_k",
                   "top_p",
                   "typical_p",
                   "repetition_penalty",
                   "length_penalty",
                   "no_repeat_ngram_size",
                   "encoder_no_repeat_ngram_size",
                   "bad_words_ids",
                   "num_return_sequences",
                   "output_scores",
                   "return_dict_in_generate",
                   "remove_invalid_values",
                   "suppress_tokens",
                   "begin_suppress_tokens",
                   "forced_bos_token_id",
                   "forced_eos_token_id"});
  config.refuse_the_rest();
}

// As in transformers, rope_scaling replaces all of rope_parameters, its rope_theta included.
JsonFields rope_of(JsonFields& config) {
  const JsonFields newer = config.inner("rope_parameters");
  const JsonFields older = config.inner("rope_scaling");
  return older.json().empty() ? newer : older;
}

const char* type_key_of(JsonFields& rope) {
  rope.harmless({"type"});
  return rope.has("rope_type") ? "rope_type" : "type";
}

void read_rope(JsonFields& config, CausalLmOptions& options) {
  JsonFields rope = rope_of(config);
  std::vector<io::Json> types{"default", "linear", "llama3"};
  if (options.vision) types.emplace_back("mrope");
  rope.allow(type_key_of(rope), types);
  for (JsonFields* fields : {&config, &rope}) fields->allow("partial_rotary_factor", {1});
  options.rope_theta =
      rope.get<double>("rope_theta", config.get<double>("rope_theta", options.vision ? 1e6 : 1e4));
  if (options.vision)
    options.vision->rope_sections =
        rope.get("mrope_section", std::optional(options.vision->rope_sections));
  const auto type = rope.get<std::string>(type_key_of(rope), "default");
  RopeScaling& scaling = options.rope_scaling;
  if (type == "linear" || type == "llama3") scaling.factor = rope.get<double>("factor");
  const char* const original = "original_max_position_embeddings";
  if (type == "llama3") {
    scaling.original_positions = config.get<double>(
        original, rope.get<double>(original, static_cast<double>(options.max_positions)));
    scaling.low_freq_factor = rope.get<double>("low_freq_factor");
    scaling.high_freq_factor = rope.get<double>("high_freq_factor");
  }
  if (!(options.rope_theta > 0 && scaling.factor > 0))
    config.refuse(R"("rope_theta" and RoPE's "factor" must be above 0.)");
  // Each type ignores the parameters of the others.
  config.harmless({original});
  rope.harmless({"factor", original, "low_freq_factor", "high_freq_factor", "attention_factor",
                 "beta_fast", "beta_slow", "short_factor", "long_factor", "mrope_section"});
  rope.refuse_the_rest();
}

// Mistral slides in every layer. Qwen does so if asked to, in the later ones. `layer_types` goes
// before either rule.
void read_windows(JsonFields& config, const std::string& family, CausalLmOptions& options) {
  const bool qwen = family.starts_with("qwen");
  config.harmless({"use_sliding_window", "max_window_layers"});
  if (family == "llama") config.allow("sliding_window", {false});
  const bool slides = family != "llama" && !config.is_null("sliding_window") &&
                      (!qwen || config.get<bool>("use_sliding_window", false));
  const int64_t window = slides ? read_size(config, "sliding_window", 4096) : 0;
  const int64_t first =
      qwen ? config.get<int64_t>("max_window_layers", options.vision ? 80 : 28) : 0;
  std::vector<std::string> types;
  for (int64_t layer = 0; layer < options.layers; ++layer)
    types.emplace_back(slides && layer >= first ? "sliding_attention" : "full_attention");
  types = config.get("layer_types", std::optional(types));
  if (std::ssize(types) != options.layers) config.allow("layer_types", {});
  for (const std::string& type : types) {
    if (type != "full_attention" && (type != "sliding_attention" || !slides))
      config.allow("layer_types", {});
    options.sliding_windows.push_back(type == "full_attention" ? 0 : window);
  }
}

// transformers 5 keeps the image processor's settings in the processor's file, which goes first.
std::optional<JsonFields> find_image_processor(const fs::path& folder) {
  if (io::is_there(folder / "processor_config.json")) {
    JsonFields processor = open_fields(folder / "processor_config.json");
    if (processor.has("image_processor")) return processor.inner("image_processor");
  }
  if (!io::is_there(folder / "preprocessor_config.json")) return {};
  return open_fields(folder / "preprocessor_config.json");
}

void take_image_settings(JsonFields config, VisionOptions& o) {
  // These "edges" are areas.
  JsonFields size = config.inner("size");
  const auto area = [&](const char* key, const char* edge, int64_t fallback) {
    return config.get<int64_t>(key, size.get<int64_t>(edge, size.get<int64_t>(key, fallback)));
  };
  o.min_pixels = area("min_pixels", "shortest_edge", 56 * 56);
  o.max_pixels = area("max_pixels", "longest_edge", 28 * 28 * 1280);
  size.refuse_the_rest();
  o.mean = config.get("image_mean", std::optional(o.mean));
  o.std = config.get("image_std", std::optional(o.std));
  for (const char* key : {"do_resize", "do_rescale", "do_normalize"}) config.allow(key, {true});
  for (const char* key : {"do_center_crop", "do_pad"}) config.allow(key, {false});
  constexpr int kBicubic = 3;
  config.allow("resample", {kBicubic});
  config.allow("rescale_factor", {1.0 / 255});
  config.allow("patch_size", {o.patch});
  config.allow("merge_size", {o.merge});
  config.allow("temporal_patch_size", {o.frames});
  config.allow("image_processor_type", {"Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast",
                                        "Qwen2VLImageProcessorPil", "Qwen2_5_VLImageProcessor"});
  config.harmless({"processor_class", "do_convert_rgb", "default_to_square", "crop_size",
                   "pad_size", "data_format", "input_data_format", "device", "return_tensors",
                   "disable_grouping", "image_seq_length"});
  config.refuse_the_rest();
}

VisionOptions read_vision(const fs::path& folder, JsonFields& whole) {
  JsonFields config = whole.inner("vision_config");
  config.allow("hidden_act", {"silu", "swish"});
  for (const char* key : {"in_channels", "in_chans"}) config.allow(key, {3});
  VisionOptions o;
  o.hidden = read_size(config, "hidden_size");
  o.intermediate = read_size(config, "intermediate_size", o.intermediate);
  o.layers = read_size(config, "depth", o.layers);
  o.heads = read_size(config, "num_heads", o.heads);
  o.patch = read_size(config, "patch_size", o.patch);
  o.merge = read_size(config, "spatial_merge_size", o.merge);
  o.frames = read_size(config, "temporal_patch_size", o.frames);
  o.window = read_size(config, "window_size", o.window);
  o.full_attention = config.get("fullatt_block_indexes", std::optional(o.full_attention));
  o.image_token = whole.get<int64_t>("image_token_id", o.image_token);

  JsonFields rope = rope_of(config);
  rope.allow(type_key_of(rope), {"axial", "default"});
  for (JsonFields* fields : {&config, &rope}) fields->allow("rope_theta", {10000});
  rope.refuse_the_rest();
  // The first is only for videos, and the weights' shapes settle the others.
  config.harmless({"tokens_per_second", "out_hidden_size", "spatial_patch_size"});
  finish_config(config);
  read_image_processor(folder, o);
  return o;
}

// The one file of the weights, or the index of their shards.
std::optional<fs::path> find_weights(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (io::is_there(folder / name)) return folder / name;
  }
  return {};
}

bool has_head_of_its_own(const fs::path& folder) {
  if (!find_weights(folder)) return false;
  const io::TensorFile file = open_causal_lm_weights(folder);
  if (!file.tensors.contains("lm_head.weight") ||
      !file.tensors.contains("model.embed_tokens.weight"))
    return false;
  const io::StoredTensor& head = file.at("lm_head.weight");
  const io::StoredTensor& table = file.at("model.embed_tokens.weight");
  constexpr int64_t kAtOnce = 1 << 22;
  for (int64_t first = 0; first < head.numel() && head.shape == table.shape; first += kAtOnce) {
    const int64_t count = std::min(kAtOnce, head.numel() - first);
    if (!head.read_range(first, count)
             .to(at::kFloat)
             .equal(table.read_range(first, count).to(at::kFloat)))
      return true;
  }
  return head.shape != table.shape;
}

}  // namespace

void read_image_processor(const fs::path& folder, VisionOptions& options) {
  if (auto config = find_image_processor(folder)) take_image_settings(std::move(*config), options);
}

CausalLmOptions read_causal_lm_config(const fs::path& folder) {
  JsonFields whole = open_fields(folder / "config.json");
  whole.allow("model_type", {"llama", "mistral", "qwen2", "qwen2_5_vl", "qwen3"});
  const auto family = whole.get<std::string>("model_type");
  const bool sees = family == "qwen2_5_vl";
  std::optional<JsonFields> nested;
  if (sees && whole.has("text_config")) nested = whole.inner("text_config");
  JsonFields& config = nested ? *nested : whole;
  config.allow("hidden_act", {"silu", "swish"});
  // The families that do not read the first two ignore them. Dropout does nothing to a score or a
  // completion, and the trainer refuses it where it would act.
  config.harmless({"attention_bias", "mlp_bias", "attention_dropout"});

  const bool attention_bias =
      (family == "llama" || family == "qwen3") && config.get<bool>("attention_bias", false);
  const int64_t positions = family == "llama" ? 2048 : (family == "mistral" ? 131072 : 32768);
  CausalLmOptions options{.vocabulary = read_size(config, "vocab_size"),
                          .hidden = read_size(config, "hidden_size"),
                          .intermediate = read_size(config, "intermediate_size"),
                          .layers = read_size(config, "num_hidden_layers"),
                          .heads = read_size(config, "num_attention_heads"),
                          .key_value_heads = read_size(config, "num_key_value_heads", 0),
                          .head_dim = read_size(config, "head_dim", family == "qwen3" ? 128 : 0),
                          .max_positions = read_size(config, "max_position_embeddings", positions),
                          .norm_eps = config.get<double>("rms_norm_eps", sees ? 1e-5 : 1e-6),
                          .qkv_bias = family.starts_with("qwen2") || attention_bias,
                          .output_bias = attention_bias,
                          .mlp_bias = family == "llama" && config.get<bool>("mlp_bias", false),
                          .tied_embeddings = (whole.get<bool>("tie_word_embeddings", false) ||
                                              config.get<bool>("tie_word_embeddings", false)) &&
                                             !has_head_of_its_own(folder),
                          .padding_token = config.get<int64_t>("pad_token_id", -1),
                          .qk_norm = family == "qwen3"};
  // As in torch.nn.Embedding, a negative one counts from the end.
  if (config.has("pad_token_id") && options.padding_token < 0)
    options.padding_token += options.vocabulary;
  if (sees) options.vision = read_vision(folder, whole);
  if (options.layers > 1000 || (sees && options.vision->layers > 1000))
    whole.refuse("its number of layers is past the limit of 1000.");
  read_windows(config, family, options);
  read_rope(config, options);
  if (nested) {
    finish_config(*nested);
    // Some versions repeat the nested keys at the top, where transformers ignores them.
    whole.harmless(nested->known());
  }
  finish_config(whole);
  return options;
}

io::TensorFile open_causal_lm_weights(const fs::path& folder) {
  const fs::path first = find_weights(folder).value_or(folder / "model.safetensors");
  std::set<std::string> shards{first.filename()};
  if (first.extension() == ".json") {
    JsonFields index = open_fields(first);
    shards.clear();
    for (const auto& [name, shard] : index.get<io::Metadata>("weight_map")) {
      if (shard.find('/') != std::string::npos) index.refuse("it names a shard in another folder.");
      shards.insert(shard);
    }
  }
  io::TensorFile all{.path = folder};
  for (const std::string& shard : shards) {
    for (auto& [stored, tensor] : io::open_weights(folder / shard).tensors) {
      // Old conversions stored what the config already determines.
      if (stored.ends_with("rotary_emb.inv_freq")) continue;
      std::string name = stored;
      if (name.starts_with("model.visual.")) name.erase(0, name.find('.') + 1);
      if (name.starts_with("model.language_model."))
        name.replace(0, name.find('.', name.find('.') + 1), "model");
      if (name != stored) all.metadata["renamed"] = "true";
      all.tensors.emplace(name, std::move(tensor));
    }
  }
  return all;
}

}  // namespace lockstep::models
