#pragma once

#include <lockstep/io/json_fields.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/models/lora.h>

// The folders that transformers and PEFT read and write.
namespace lockstep::trainer::language {

inline constexpr const char* kWholeWeights = "model.safetensors";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kGenerationConfig = "generation_config.json";
/// A folder, with a file for each template other than the default.
inline constexpr const char* kNamedTemplates = "additional_chat_templates";
inline constexpr std::array kTokenizerFiles{"tokenizer.json",    "tokenizer_config.json",
                                            "tokenizer.model",   "special_tokens_map.json",
                                            "added_tokens.json", "vocab.json",
                                            "merges.txt",        "chat_template.jinja",
                                            "chat_template.json"};

/// The files that transformers wants to find beside a config and its weights.
std::vector<std::string> companion_files();
bool has_tokenizer(const std::filesystem::path& folder);
/// Whether it has a config and all weights, and not just an adapter's.
bool has_whole_model(const std::filesystem::path& folder);

/// Empty if there is no such file.
io::Metadata metadata_of(const std::filesystem::path& weights);
/// Stands for the values of the folder's model, however they are split into files. It reads small
/// tensors whole, and pieces from all over each large one.
std::string fingerprint_of_model(const std::filesystem::path& folder, bool tied_embeddings);
/// From generation_config.json, or else from config.json.
std::vector<int64_t> end_tokens_in(const std::filesystem::path& folder);

/// The name that transformers gives a tensor or layer of Qwen2.5-VL in memory, and so PEFT on disk.
std::string nested_name(const std::string& name);

/// An adapter as PEFT saves it.
struct PeftAdapter {
  /// Refuses, by name, what is more than plain LoRA.
  explicit PeftAdapter(const std::filesystem::path& folder);

  std::filesystem::path folder;
  io::Json config;
  /// Of its weights.
  std::string checksum;
  io::Metadata metadata;
  /// Its targets are the layers that the file has.
  models::LoraOptions options;
  /// Under the model's own names.
  std::map<std::string, io::StoredTensor> tensors;
};

}  // namespace lockstep::trainer::language
