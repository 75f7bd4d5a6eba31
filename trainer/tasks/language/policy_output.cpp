// What a policy writes: a model for transformers, or an adapter for PEFT.
#include <fmt/format.h>

#include <lockstep/core/weights.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/policy.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestCompanion = uint64_t{1} << 28;

void copy_companion(const fs::path& from, const fs::path& to) {
  io::write_file(to, io::InputFile(from).read_all(kLongestCompanion));
}

// fs::remove_all would crash under PyTorch's wheels, which export a faulty copy of it.
void remove_files_in(const fs::path& folder) {
  if (!io::is_there(folder)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory() && !entry.is_symlink()) remove_files_in(entry);
    fs::remove(entry);
  }
}

void write_json(const fs::path& path, const io::Json& json) {
  io::write_file(path, io::to_text(json, 2) + "\n");
}

io::Json read_if_there(const fs::path& path) {
  return io::is_there(path) ? io::read_json_object(path) : io::Json::object();
}

}  // namespace

void Policy::save(const fs::path& folder, const io::Metadata& metadata) const {
  const bool nests = model_->options().vision && (saves_adapter_ || has_nested_names_);
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, std::string> own_names;
  for (const auto& item : model_->named_parameters()) {
    const std::string& name = item.key();
    const bool of_adapter = name.find(".lora_") != std::string::npos;
    if (of_adapter != saves_adapter_ || name.ends_with("_start.weight") ||
        (model_->options().tied_embeddings && name == "lm_head.weight"))
      continue;
    const std::string stored =
        (saves_adapter_ ? "base_model.model." : "") + (nests ? nested_name(name) : name);
    tensors.emplace(stored, item.value());
    own_names.emplace(stored, name);
  }
  const ProcessGroup& group = context_->group();
  group.on_rank_zero([&] {
    set_other_form_aside(folder);
    write_companions(folder);
  });
  io::Metadata own = metadata;
  if (start_) own["started_from"] = start_->checksum;
  if (saves_adapter_ || needs_.reference) own["base_fingerprint"] = base_fingerprint_;
  // Paths start from the saved folder, so they survive a move of the whole project, and tell nobody
  // where it lay.
  if (saves_adapter_) own["base_model"] = fs::proximate(folder_, folder);
  if (needs_.reference) own["reference_model"] = fs::proximate(folder_, folder);
  if (needs_.reference && start_) own["reference_adapter"] = fs::proximate(start_->folder, folder);
  std::erase_if(own, [&](const auto& entry) {
    return (!saves_adapter_ || start_) && entry.first.starts_with("model.lora.");
  });
  save_weights(
      group, tensors, folder / (saves_adapter_ ? kAdapterWeights : kWholeWeights), own,
      [&](const std::string& stored) { return merged(own_names.at(stored), tensors.at(stored)); });
}

// A run may have saved an adapter before and a merged model now, and the older must not pass for
// it.
void Policy::set_other_form_aside(const fs::path& folder) const {
  const std::array names = saves_adapter_ ? std::array{kWholeWeights, "config.json"}
                                          : std::array{kAdapterWeights, kAdapterConfig};
  std::error_code absent;
  if (fs::equivalent(folder, folder_, absent) || !metadata_of(folder / names[0]).contains("step"))
    return;
  const fs::path aside =
      folder / ("step-" + std::to_string(std::strtoll(
                              metadata_of(folder / names[0])["step"].c_str(), nullptr, 10)));
  io::create_folder(aside);
  for (const char* name : names) fs::rename(folder / name, aside / name, absent);
}

void Policy::checkpoint(Archive& archive) {
  if (model_->options().vision) archive.field("nested_names", has_nested_names_);
  if (archive.loading() || context_->group().rank() != 0 || std::exchange(has_copied_, true))
    return;
  const fs::path copy = context_->config().get<fs::path>("output") / kCopyOfCompanions;
  // A run that never reached a checkpoint may have left another model's files.
  if (!context_->resumes()) remove_files_in(copy);
  io::create_folder(copy);
  write_companions(copy);
}

at::Tensor Policy::merged(const std::string& name, const at::Tensor& parameter) const {
  const ProcessGroup& group = context_->group();
  at::Tensor whole = whole_parameter(group, parameter);
  const std::string layer = name.substr(0, name.rfind('.'));
  if (!lora_ || !name.ends_with(".weight") || !lora_->layers().contains(layer)) return whole;
  const auto parts = lora_->layers().at(layer)->named_parameters();
  const at::Tensor down = whole_parameter(group, parts["lora_A.weight"]).to(at::kFloat);
  const at::Tensor up = whole_parameter(group, parts["lora_B.weight"]).to(at::kFloat);
  return at::addmm(whole.to(at::kFloat), up, down, 1, lora_->scale());
}

io::Json Policy::adapter_config() const {
  const models::LoraOptions options = lora_options(start_);
  io::Json config =
      start_ ? start_->config
             : io::Json{{"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"bias", "none"}};
  config.update({{"r", options.rank},
                 {"lora_alpha", options.alpha},
                 {"use_rslora", false},
                 {"lora_dropout", options.dropout},
                 {"base_model_name_or_path", fs::proximate(folder_).string()}});
  if (start_) return config;
  for (const std::string& target : targets_)
    config["target_modules"].push_back(model_->options().vision ? nested_name(target) : target);
  if (std::ranges::count(targets_, "all-linear") > 0) config["target_modules"] = "all-linear";
  return config;
}

void Policy::write_templates(const fs::path& folder) const {
  if (const auto& own = context_->config().get<fs::path>("data.chat_template"); !own.empty()) {
    // It has served for all rows, and transformers would prefer any of the others.
    copy_companion(own, folder / "chat_template.jinja");
    fs::remove(folder / "chat_template.json");
    remove_files_in(folder / kNamedTemplates);
  } else if (io::is_there(tokenizer_ / kNamedTemplates)) {
    io::create_folder(folder / kNamedTemplates);
    for (const fs::path& file : fs::directory_iterator(tokenizer_ / kNamedTemplates)) {
      if (file.extension() == ".jinja")
        copy_companion(file, folder / kNamedTemplates / file.filename());
    }
  }
}

// A base model's end token is often not the one with which its template ends a turn.
void Policy::write_end_tokens(const fs::path& folder) const {
  const std::vector<int64_t> tokens = end_tokens();
  if (tokens == end_tokens_in(folder)) return;
  io::Json config = read_if_there(folder / kGenerationConfig);
  config["eos_token_id"] = tokens;
  // With this mark, transformers 4 may make the file's settings anew from config.json.
  config.erase("_from_model_config");
  write_json(folder / kGenerationConfig, config);
}

void Policy::write_pixel_limits(const fs::path& folder) const {
  const models::VisionOptions& o = *model_->options().vision;
  const io::Json limits{
      {"min_pixels", o.min_pixels},
      {"max_pixels", o.max_pixels},
      {"size", {{"shortest_edge", o.min_pixels}, {"longest_edge", o.max_pixels}}}};
  io::Json processor = read_if_there(folder / "processor_config.json");
  if (processor["image_processor"].is_object()) {
    processor["image_processor"].update(limits);
    write_json(folder / "processor_config.json", processor);
  }
  io::Json config{{"image_processor_type", "Qwen2VLImageProcessor"},
                  {"patch_size", o.patch},
                  {"merge_size", o.merge},
                  {"temporal_patch_size", o.frames},
                  {"image_mean", o.mean},
                  {"image_std", o.std}};
  config.update(read_if_there(folder / "preprocessor_config.json"));
  config.update(limits);
  write_json(folder / "preprocessor_config.json", config);
}

void Policy::write_companions(const fs::path& folder) const {
  // A template in one form must not meet another model's in the other.
  const bool has_template = io::is_there(tokenizer_ / "chat_template.jinja") ||
                            io::is_there(tokenizer_ / "chat_template.json");
  for (const std::string& name : companion_files()) {
    const bool is_own =
        io::is_there(tokenizer_ / name) || (has_template && name.starts_with("chat_template."));
    const fs::path source =
        name == kGenerationConfig ? generation_config() : (is_own ? tokenizer_ : folder_) / name;
    if (io::is_there(source)) copy_companion(source, folder / name);
  }
  write_templates(folder);
  if (model_->options().vision) write_pixel_limits(folder);
  write_json(folder / (saves_adapter_ ? kAdapterConfig : "config.json"),
             saves_adapter_ ? adapter_config() : model_config());
  write_end_tokens(folder);
}

io::Json Policy::model_config() const {
  io::Json config = io::read_json_object(folder_ / "config.json");
  const io::Json current{{"dtype", dtype_ == at::kBFloat16 ? "bfloat16" : "float32"},
                         {"torch_dtype", dtype_ == at::kBFloat16 ? "bfloat16" : "float32"},
                         {"tie_word_embeddings", model_->options().tied_embeddings}};
  for (const std::string part : {"", "/text_config", "/vision_config"}) {
    if (const io::Json::json_pointer place(part);
        config.contains(place) && config[place].is_object())
      config[place].erase("_name_or_path");
    for (const auto& [key, value] : current.items()) {
      const io::Json::json_pointer place(fmt::format("{}/{}", part, key));
      if (config.contains(place)) config[place] = value;
    }
  }
  return config;
}

}  // namespace lockstep::trainer::language
