// What a Hugging Face folder says about its model.
#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/models/causal_lm.h>

namespace lockstep::models {
namespace {

namespace fs = std::filesystem;
using io::Json;

constexpr uint64_t kLongestJson = 16 << 20;

class Settings {
 public:
  Settings(const io::InputFile& file, Json json) : file_(file), json_(std::move(json)) {}

  bool has(const char* key) const { return json_.contains(key) && !json_[key].is_null(); }
  bool is_null(const char* key) const { return json_.contains(key) && json_[key].is_null(); }
  Settings inner(const char* key) const { return {file_, has(key) ? json_[key] : Json::object()}; }

  template <class T>
  T get(const char* key, std::optional<T> fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    if (!has(key)) file_.refuse(fmt::format("it has no \"{}\".", key));
    try {
      return json_[key].get<T>();
    } catch (const Json::exception&) {
      file_.refuse(fmt::format("\"{}\" cannot be {:.60}.", key, io::to_text(json_[key])));
    }
  }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}) const {
    const auto value = get<int64_t>(key, fallback);
    if (has(key) && (value < 1 || value > (1 << 24))) {
      file_.refuse(fmt::format("\"{}\" is {}. It must be from 1 to 2^24.", key, value));
    }
    return value;
  }

  /// The key may be absent or have one of these values, and anything else asks for what we lack.
  void allow(const char* key, const std::vector<Json>& values) const {
    if (!has(key) || std::ranges::count(values, json_[key]) > 0) return;
    file_.refuse(fmt::format("\"{}\" is {:.60}, which lockstep's causal_lm does not support.{}",
                             key, io::to_text(json_[key]),
                             values.empty() ? "" : " It takes " + io::to_text(Json(values)) + "."));
  }

 private:
  const io::InputFile& file_;
  Json json_;
};

Json read_json(const io::InputFile& file) {
  try {
    return io::parse_json(file.read_all(kLongestJson));
  } catch (const Json::exception& error) {
    file.refuse(fmt::format("it is not JSON ({}).", io::describe(error)));
  }
}

void read_rope(const Settings& config, CausalLmOptions& options) {
  const Settings rope =
      config.inner(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  const char* const type_key = rope.has("rope_type") ? "rope_type" : "type";
  rope.allow(type_key, {"default", "linear", "llama3", "mrope"});
  for (const Settings* settings : {&config, &rope}) settings->allow("partial_rotary_factor", {1});
  options.rope_theta =
      rope.get<double>("rope_theta", config.get<double>("rope_theta", options.vision ? 1e6 : 1e4));
  if (options.vision)
    options.vision->rope_sections =
        rope.get("mrope_section", std::optional(options.vision->rope_sections));
  const auto type = rope.get<std::string>(type_key, "default");
  if (type != "default" && type != "mrope")
    options.rope_scaling.factor = rope.get<double>("factor");
  if (type != "llama3") return;
  options.rope_scaling.original_positions = rope.get<double>("original_max_position_embeddings");
  options.rope_scaling.low_freq_factor = rope.get<double>("low_freq_factor");
  options.rope_scaling.high_freq_factor = rope.get<double>("high_freq_factor");
}

// Mistral slides in every layer. Qwen does so if asked to, in the later ones.
void read_windows(const Settings& config, const std::string& family, CausalLmOptions& options) {
  const bool qwen = family.starts_with("qwen");
  if (family == "llama") config.allow("sliding_window", {false});
  const bool slides = family != "llama" && !config.is_null("sliding_window") &&
                      (!qwen || config.get<bool>("use_sliding_window", false));
  const int64_t window = slides ? config.size("sliding_window", 4096) : 0;
  const int64_t first = qwen ? config.get<int64_t>("max_window_layers", 28) : 0;
  std::vector<std::string> types;
  for (int64_t layer = 0; layer < options.layers; ++layer)
    types.emplace_back(slides && layer >= first ? "sliding_attention" : "full_attention");
  if (qwen) types = config.get("layer_types", std::optional(types));
  for (const std::string& type : types) {
    if (std::ssize(types) != options.layers ||
        (type != "full_attention" && (type != "sliding_attention" || !slides)))
      config.allow("layer_types", {});
    options.sliding_windows.push_back(type == "full_attention" ? 0 : window);
  }
}

// transformers 5 has moved the image processor's settings into the processor's file.
void read_image_processor(const fs::path& folder, VisionOptions& o) {
  for (const std::string name : {"preprocessor_config.json", "processor_config.json"}) {
    if (!io::is_there(folder / name)) continue;
    const io::InputFile file(folder / name);
    const Settings whole(file, read_json(file));
    const Settings config =
        name == "processor_config.json" ? whole.inner("image_processor") : whole;
    // These "edges" are areas.
    const Settings size = config.inner("size");
    o.min_pixels = config.get<int64_t>(
        "min_pixels",
        size.get<int64_t>("shortest_edge", size.get<int64_t>("min_pixels", o.min_pixels)));
    o.max_pixels = config.get<int64_t>(
        "max_pixels",
        size.get<int64_t>("longest_edge", size.get<int64_t>("max_pixels", o.max_pixels)));
    o.mean = config.get("image_mean", std::optional(o.mean));
    o.std = config.get("image_std", std::optional(o.std));
    for (const char* key : {"do_resize", "do_rescale", "do_normalize"}) config.allow(key, {true});
  }
}

VisionOptions read_vision(const fs::path& folder, const Settings& whole) {
  const Settings config = whole.inner("vision_config");
  config.allow("hidden_act", {"silu", "swish"});
  config.allow("in_channels", {3});
  VisionOptions o;
  o.hidden = config.size("hidden_size");
  o.intermediate = config.size("intermediate_size", o.intermediate);
  o.layers = config.size("depth", o.layers);
  o.heads = config.size("num_heads", o.heads);
  o.patch = config.size("patch_size", o.patch);
  o.merge = config.size("spatial_merge_size", o.merge);
  o.frames = config.size("temporal_patch_size", o.frames);
  o.window = config.size("window_size", o.window);
  o.full_attention = config.get("fullatt_block_indexes", std::optional(o.full_attention));
  o.image_token = whole.get<int64_t>("image_token_id", o.image_token);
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

CausalLmOptions read_causal_lm_config(const fs::path& folder) {
  const io::InputFile file(folder / "config.json");
  const Settings whole(file, read_json(file));
  whole.allow("model_type", {"llama", "mistral", "qwen2", "qwen2_5_vl", "qwen3"});
  whole.allow("quantization_config", {});
  const auto family = whole.get<std::string>("model_type");
  const Settings config = whole.has("text_config") ? whole.inner("text_config") : whole;
  config.allow("hidden_act", {"silu", "swish"});
  config.allow("attention_dropout", {0});

  const bool sees = family == "qwen2_5_vl";
  const bool attention_bias =
      (family == "llama" || family == "qwen3") && config.get<bool>("attention_bias", false);
  CausalLmOptions options{
      .vocabulary = config.size("vocab_size"),
      .hidden = config.size("hidden_size"),
      .intermediate = config.size("intermediate_size"),
      .layers = config.size("num_hidden_layers"),
      .heads = config.size("num_attention_heads"),
      .key_value_heads = config.size("num_key_value_heads", 0),
      .head_dim = config.size("head_dim", family == "qwen3" ? 128 : 0),
      .max_positions = config.size("max_position_embeddings", family == "llama" ? 2048 : 32768),
      .norm_eps = config.get<double>("rms_norm_eps", sees ? 1e-5 : 1e-6),
      .qkv_bias = family.starts_with("qwen2") || attention_bias,
      .output_bias = attention_bias,
      .mlp_bias = family == "llama" && config.get<bool>("mlp_bias", false),
      .tied_embeddings = (whole.get<bool>("tie_word_embeddings", false) ||
                          config.get<bool>("tie_word_embeddings", false)) &&
                         !has_head_of_its_own(folder),
      .padding_token = config.get<int64_t>("pad_token_id", -1),
      .qk_norm = family == "qwen3"};
  if (sees) options.vision = read_vision(folder, whole);
  if (options.layers > 1000 || (sees && options.vision->layers > 1000))
    file.refuse("its number of layers is past the limit of 1000.");
  read_windows(config, family, options);
  read_rope(config, options);
  return options;
}

io::TensorFile open_causal_lm_weights(const fs::path& folder) {
  const fs::path first = find_weights(folder).value_or(folder / "model.safetensors");
  std::set<std::string> shards{first.filename()};
  if (first.extension() == ".json") {
    const io::InputFile file(first);
    shards.clear();
    for (const auto& [name, shard] :
         Settings(file, read_json(file)).get<io::Metadata>("weight_map")) {
      if (shard.find('/') != std::string::npos) file.refuse("it names a shard in another folder.");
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
