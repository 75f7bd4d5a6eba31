#include "model_folder.h"

#include <regex>

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/models/causal_lm.h>

namespace lockstep::trainer::language {
namespace {

void refuse_all_but_plain_lora(io::JsonFields& config) {
  config.allow("peft_type", {"LORA"});
  config.allow("bias", {"none"});
  // The others, such as PiSSA and OLoRA, alter the base model whenever PEFT loads the adapter.
  config.allow("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  // Each variant of LoRA is off while its key is false or empty, and so is any that PEFT may add.
  for (const auto& [key, value] : config.json().items()) {
    if (value == false || value.empty()) config.harmless({key});
  }
  for (const char* key :
       {"use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "modules_to_save", "rank_pattern",
        "alpha_pattern", "layer_replication", "trainable_token_indices", "target_parameters",
        "alora_invocation_tokens", "arrow_config", "megatron_config"}) {
    if (!config.known().contains(key)) config.allow(key, {});
  }
  // These describe the adapter, or act only at initialisation or in a variant that is refused.
  config.harmless({"base_model_name_or_path", "revision", "task_type", "auto_mapping",
                   "inference_mode", "runtime_config", "loftq_config", "eva_config", "corda_config",
                   "megatron_core", "qalora_group_size", "ensure_weight_tying", "layers_pattern"});
}

// The key in whose view PEFT would leave that layer's adapter out, if any. A string in place of a
// list of names is a regular expression of Python's, and is taken to fit the file.
const char* key_that_excludes(io::JsonFields& config, const std::string& layer) {
  const auto list = [&](const char* key) {
    const bool is_list = config.has(key) && !config.json()[key].is_string();
    return is_list ? config.get<std::vector<std::string>>(key) : std::vector<std::string>();
  };
  const auto fits = [&](const std::string& name) { return ("." + layer).ends_with("." + name); };
  const std::vector<std::string> targets = list("target_modules");
  if (std::ranges::any_of(list("exclude_modules"), fits)) return "exclude_modules";
  if (!targets.empty() && std::ranges::none_of(targets, fits)) return "target_modules";
  const char* const numbers = "layers_to_transform";
  if (!config.has(numbers) || config.json()[numbers].empty() ||
      std::ranges::count(targets, layer) > 0)
    return nullptr;
  // One number iterates as a list of itself.
  for (const io::Json& number : config.json()[numbers]) {
    if (layer.find("." + io::to_text(number) + ".") != std::string::npos) return nullptr;
  }
  return numbers;
}

}  // namespace

std::vector<std::string> companion_files() {
  std::vector<std::string> names{kGenerationConfig, "preprocessor_config.json",
                                 "processor_config.json", "video_preprocessor_config.json"};
  names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  return names;
}

bool has_tokenizer(const std::filesystem::path& folder) {
  return std::ranges::any_of(std::array{"tokenizer.json", "tokenizer.model", "vocab.json"},
                             [&](const char* name) { return io::is_there(folder / name); });
}

bool has_whole_model(const std::filesystem::path& folder) {
  const auto is_weights = [](const std::filesystem::path& file) {
    const std::string name = file.filename();
    return name.starts_with(kWholeWeights) || name.starts_with("pytorch_model.bin");
  };
  return io::is_there(folder / "config.json") &&
         std::ranges::any_of(std::filesystem::directory_iterator(folder), is_weights);
}

io::Metadata metadata_of(const std::filesystem::path& weights) {
  return io::is_there(weights) ? io::open_safetensors(weights).metadata : io::Metadata();
}

std::string fingerprint_of_model(const std::filesystem::path& folder, bool tied_embeddings) {
  constexpr int64_t kPieces = 16;
  constexpr int64_t kPiece = 4096;
  uint64_t sum = 0;
  for (const auto& [name, tensor] : models::open_causal_lm_weights(folder).tensors) {
    // A tied head is stored by some and left out by others.
    if (tied_embeddings && name == "lm_head.weight") continue;
    const int64_t count = tensor.numel();
    for (int64_t first = 0; first < count; first += std::max(count / kPieces, kPiece)) {
      const at::Tensor piece =
          tensor.read_range(first, std::min(kPiece, count - first)).to(at::kFloat).contiguous();
      sum = io::checksum({static_cast<const char*>(piece.data_ptr()), piece.nbytes()}, sum);
    }
  }
  return fmt::format("{:x}", sum);
}

std::vector<int64_t> end_tokens_in(const std::filesystem::path& folder) {
  for (const char* name : {kGenerationConfig, "config.json"}) {
    if (!io::is_there(folder / name)) continue;
    io::Json config = io::read_json_object(folder / name);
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

PeftAdapter::PeftAdapter(const std::filesystem::path& folder) : folder(folder) {
  io::JsonFields fields(folder / kAdapterConfig,
                        "It reads only plain LoRA, so merge this adapter with PEFT.");
  config = fields.json();
  refuse_all_but_plain_lora(fields);
  options = {.rank = fields.get<int64_t>("r", 8),
             .alpha = fields.get<double>("lora_alpha", 8),
             .targets = {},
             .dropout = fields.get<double>("lora_dropout", 0)};
  if (fields.get<bool>("use_rslora", false)) options.alpha *= std::sqrt(options.rank);
  // The file's tensors say which layers are adapted, and are compared with these below.
  fields.harmless({"target_modules", "exclude_modules", "layers_to_transform"});
  fields.refuse_the_rest();

  const std::filesystem::path older = folder / "adapter_model.bin";
  const io::TensorFile file = io::open_weights(
      !io::is_there(folder / kAdapterWeights) && io::is_there(older) ? older
                                                                     : folder / kAdapterWeights);
  checksum = fmt::format("{:x}", io::InputFile(file.path).checksum());
  metadata = file.metadata;
  const std::regex of_peft(R"(base_model\.model\.(.*)\.lora_([AB])\.weight)");
  const std::regex nesting(R"(^model\.(?=visual\.)|\.language_model)");
  for (const auto& [stored, tensor] : file.tensors) {
    std::smatch part;
    const bool is_lora = std::regex_match(stored, part, of_peft) && tensor.shape.size() == 2;
    if (!is_lora || tensor.shape[part[2] == "A" ? 0 : 1] != options.rank) {
      throw std::invalid_argument(
          fmt::format("{}: \"{}\" is not the half of a linear layer's adapter of rank {}. Merge "
                      "this adapter with PEFT.",
                      file.path.string(), stored, options.rank));
    }
    if (const char* key = key_that_excludes(fields, part.str(1))) {
      fields.refuse(
          fmt::format("\"{}\" leaves out {}, for which the adapter has weights. Make the "
                      "two agree.",
                      key, part.str(1)));
    }
    const std::string layer = std::regex_replace(part.str(1), nesting, "");
    if (part[2] == "A") options.targets.push_back(layer);
    tensors.emplace(fmt::format("{}.lora_{}.weight", layer, part.str(2)), tensor);
  }
}

}  // namespace lockstep::trainer::language
