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
  rope.allow(type_key, {"default", "linear", "llama3"});
  for (const Settings* settings : {&config, &rope}) settings->allow("partial_rotary_factor", {1});
  options.rope_theta = rope.get<double>("rope_theta", config.get<double>("rope_theta", 10000));
  const auto type = rope.get<std::string>(type_key, "default");
  if (type != "default") options.rope_scaling.factor = rope.get<double>("factor");
  if (type != "llama3") return;
  options.rope_scaling.original_positions = rope.get<double>("original_max_position_embeddings");
  options.rope_scaling.low_freq_factor = rope.get<double>("low_freq_factor");
  options.rope_scaling.high_freq_factor = rope.get<double>("high_freq_factor");
}

}  // namespace

CausalLmOptions read_causal_lm_config(const fs::path& folder) {
  const io::InputFile file(folder / "config.json");
  const Settings config(file, read_json(file));
  config.allow("model_type", {"llama", "qwen2"});
  config.allow("hidden_act", {"silu", "swish"});
  config.allow("attention_dropout", {0});
  config.allow("quantization_config", {});
  const bool qwen = config.get<std::string>("model_type") == "qwen2";
  config.allow(qwen ? "use_sliding_window" : "sliding_window", {false});

  const bool attention_bias = !qwen && config.get<bool>("attention_bias", false);
  CausalLmOptions options{
      .vocabulary = config.size("vocab_size"),
      .hidden = config.size("hidden_size"),
      .intermediate = config.size("intermediate_size"),
      .layers = config.size("num_hidden_layers"),
      .heads = config.size("num_attention_heads"),
      .key_value_heads = config.size("num_key_value_heads", 0),
      .head_dim = config.size("head_dim", 0),
      .max_positions = config.size("max_position_embeddings", qwen ? 32768 : 2048),
      .norm_eps = config.get<double>("rms_norm_eps", 1e-6),
      .qkv_bias = qwen || attention_bias,
      .output_bias = attention_bias,
      .mlp_bias = !qwen && config.get<bool>("mlp_bias", false),
      .tied_embeddings = config.get<bool>("tie_word_embeddings", false),
      .padding_token = config.get<int64_t>("pad_token_id", -1)};
  if (options.layers > 1000) file.refuse("\"num_hidden_layers\" is past the limit of 1000.");
  config.allow("layer_types", {Json(options.layers, "full_attention")});
  read_rope(config, options);
  return options;
}

io::TensorFile open_causal_lm_weights(const fs::path& folder) {
  std::set<std::string> shards{"model.safetensors"};
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::exists(folder / "model.safetensors") && fs::exists(index)) {
    const io::InputFile file(index);
    shards.clear();
    for (const auto& [name, shard] :
         Settings(file, read_json(file)).get<io::Metadata>("weight_map")) {
      if (shard.find('/') != std::string::npos) file.refuse("it names a shard in another folder.");
      shards.insert(shard);
    }
  }
  io::TensorFile all{.path = folder};
  for (const std::string& shard : shards)
    all.tensors.merge(io::open_weights(folder / shard).tensors);
  // Old conversions stored what the config already determines.
  std::erase_if(all.tensors,
                [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  return all;
}

}  // namespace lockstep::models
