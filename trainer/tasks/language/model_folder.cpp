#include "model_folder.h"

#include <regex>

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer::language {
namespace {

// Those of PEFT's settings that change the maths, and are off if they are empty or false.
constexpr std::array kBeyondLora{"use_dora",
                                 "use_qalora",
                                 "lora_bias",
                                 "fan_in_fan_out",
                                 "modules_to_save",
                                 "rank_pattern",
                                 "alpha_pattern",
                                 "layer_replication",
                                 "trainable_token_indices",
                                 "target_parameters",
                                 "alora_invocation_tokens"};

}  // namespace

std::vector<std::string> companion_files() {
  std::vector<std::string> names{"generation_config.json", "preprocessor_config.json",
                                 "processor_config.json", "video_preprocessor_config.json"};
  names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  return names;
}

bool has_tokenizer(const std::filesystem::path& folder) {
  return std::ranges::any_of(std::array{"tokenizer.json", "tokenizer.model", "vocab.json"},
                             [&](const char* name) { return io::is_there(folder / name); });
}

io::Metadata metadata_of(const std::filesystem::path& weights) {
  return io::is_there(weights) ? io::open_safetensors(weights).metadata : io::Metadata();
}

io::Json read_object(const std::filesystem::path& path) {
  const io::InputFile file(path);
  try {
    const io::Json json = io::parse_json(file.read_all(16 << 20));
    if (json.is_object()) return json;
    file.refuse("it is not a JSON object.");
  } catch (const io::Json::exception& error) {
    file.refuse(fmt::format("it is not JSON ({}).", io::describe(error)));
  }
}

std::vector<int64_t> end_tokens_in(const std::filesystem::path& folder) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!io::is_there(folder / name)) continue;
    io::Json config = read_object(folder / name);
    if (config["eos_token_id"].is_null() && config["text_config"].is_object())
      config = io::Json(config["text_config"]);
    std::vector<int64_t> tokens;
    // One number iterates as a list of itself.
    for (const io::Json& token : config["eos_token_id"]) {
      if (token.is_number_integer()) tokens.push_back(token);
    }
    if (!tokens.empty()) return tokens;
  }
  return {};
}

std::string nested_name(const std::string& name) {
  if (name.starts_with("visual.")) return "model." + name;
  return name.starts_with("model.") ? "model.language_model" + name.substr(name.find('.')) : name;
}

PeftAdapter::PeftAdapter(const std::filesystem::path& folder)
    : folder(folder), config(read_object(folder / kAdapterConfig)) {
  const auto refuse = [&](const std::string& key) {
    throw std::invalid_argument(fmt::format(
        "{}: \"{}\" is {:.60}, and lockstep reads only plain LoRA. Merge this adapter with PEFT.",
        (folder / kAdapterConfig).string(), key, io::to_text(config.value(key, io::Json()))));
  };
  if (config.value("peft_type", io::Json("LORA")) != "LORA") refuse("peft_type");
  if (config.value("bias", io::Json("none")) != "none") refuse("bias");
  for (const char* key : kBeyondLora) {
    if (config.contains(key) && !config[key].empty() && config[key] != false) refuse(key);
  }
  const auto number = [&](const char* key, double absent) {
    if (config.contains(key) && !config[key].is_number()) refuse(key);
    return config.value(key, absent);
  };
  options = {.rank = std::llround(number("r", 8)),
             .alpha = number("lora_alpha", 8),
             .targets = {},
             .dropout = number("lora_dropout", 0)};
  if (config.value("use_rslora", io::Json()) == true) options.alpha *= std::sqrt(options.rank);

  const std::filesystem::path older = folder / "adapter_model.bin";
  const io::TensorFile file = io::open_weights(
      !io::is_there(folder / kAdapterWeights) && io::is_there(older) ? older
                                                                     : folder / kAdapterWeights);
  checksum = fmt::format("{:x}", io::InputFile(file.path).checksum());
  const std::regex of_peft(
      R"(base_model\.model\.(?:model\.(?=visual\.))?(.*)\.lora_([AB])\.weight)");
  for (const auto& [stored, tensor] : file.tensors) {
    std::smatch part;
    const bool is_lora = std::regex_match(stored, part, of_peft) && tensor.shape.size() == 2;
    if (!is_lora || tensor.shape[part[2] == "A" ? 0 : 1] != options.rank) {
      throw std::invalid_argument(
          fmt::format("{}: \"{}\" is not the half of a linear layer's adapter of rank {}. Merge "
                      "this adapter with PEFT.",
                      file.path.string(), stored, options.rank));
    }
    const std::string layer =
        std::regex_replace(part.str(1), std::regex(R"(^model\.language_model)"), "model");
    if (part[2] == "A") options.targets.push_back(layer);
    tensors.emplace(fmt::format("{}.lora_{}.weight", layer, part.str(2)), tensor);
  }
}

}  // namespace lockstep::trainer::language
