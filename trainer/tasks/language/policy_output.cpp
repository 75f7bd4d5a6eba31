// What a policy writes: a model for transformers, or an adapter for PEFT.
#include <fmt/format.h>

#include <lockstep/core/weights.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/policy.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestCompanion = uint64_t{1} << 28;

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
  if (has_reference_) own["reference_model"] = fs::absolute(folder_);
  if (has_reference_ && start_) own["reference_adapter"] = fs::absolute(start_->folder);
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
                 {"base_model_name_or_path", fs::absolute(folder_).string()}});
  if (start_) return config;
  for (const std::string& target : targets_)
    config["target_modules"].push_back(model_->options().vision ? nested_name(target) : target);
  if (std::ranges::count(targets_, "all-linear") > 0) config["target_modules"] = "all-linear";
  return config;
}

void Policy::write_companions(const fs::path& folder) const {
  // A template in one form must not meet another model's in the other.
  const bool has_template = io::is_there(tokenizer_ / "chat_template.jinja") ||
                            io::is_there(tokenizer_ / "chat_template.json");
  for (const std::string& name : companion_files()) {
    const bool is_own =
        io::is_there(tokenizer_ / name) || (has_template && name.starts_with("chat_template."));
    const fs::path source = (is_own ? tokenizer_ : folder_) / name;
    if (io::is_there(source))
      io::write_file(folder / name, io::InputFile(source).read_all(kLongestCompanion));
  }
  if (const auto& own = context_->config().get<fs::path>("data.chat_template"); !own.empty()) {
    io::write_file(folder / "chat_template.jinja", io::InputFile(own).read_all(kLongestCompanion));
    fs::remove(folder / "chat_template.json");
  }
  if (saves_adapter_)
    return io::write_file(folder / kAdapterConfig, io::to_text(adapter_config(), 2) + "\n");
  io::Json config = read_object(folder_ / "config.json");
  const io::Json current{{"dtype", dtype_ == at::kBFloat16 ? "bfloat16" : "float32"},
                         {"torch_dtype", dtype_ == at::kBFloat16 ? "bfloat16" : "float32"},
                         {"tie_word_embeddings", model_->options().tied_embeddings}};
  for (const std::string part : {"", "/text_config", "/vision_config"}) {
    for (const auto& [key, value] : current.items()) {
      const io::Json::json_pointer place(fmt::format("{}/{}", part, key));
      if (config.contains(place)) config[place] = value;
    }
  }
  io::write_file(folder / "config.json", io::to_text(config, 2) + "\n");
}

}  // namespace lockstep::trainer::language
