#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/config/keys.h>
#include <lockstep/trainer/config/values.h>

namespace lockstep::trainer {
namespace {

constexpr uint64_t kLongestConfig = 1 << 20;

// What other tools call some of the keys.
constexpr std::array<std::pair<const char*, const char*>, 11> kOtherNames{
    {{"learning_rate", "optimizer.lr"},
     {"num_epochs", "train.epochs"},
     {"steps", "train.max_steps"},
     {"num_workers", "data.workers"},
     {"grad_clip", "train.clip_norm"},
     {"max_grad_norm", "train.clip_norm"},
     {"output_dir", "output"},
     {"img_size", "data.image_size"},
     {"validation", "data.val"},
     {"r", "model.lora.rank"},
     {"target_modules", "model.lora.targets"}}};

std::string_view leaf(std::string_view key) { return key.substr(key.rfind('.') + 1); }

bool belongs(const Entry& entry, const Key& key) {
  return entry.key == key.name || (key.name == kLrScales && entry.key.starts_with(key.name + "."));
}

std::string nearest_key(const std::string& unknown, const std::vector<Key>& keys) {
  // The last word counts most, so that a key in the wrong section finds its own.
  std::set<std::pair<size_t, std::string>> ranked;
  const auto consider = [&](std::string_view word, const std::string& key) {
    ranked.emplace((100 * edit_distance(leaf(unknown), word)) + edit_distance(unknown, key), key);
  };
  for (const Key& key : keys) consider(leaf(key.name), key.name);
  for (const auto& [word, key] : kOtherNames) consider(word, key);
  return ranked.begin()->second;
}

void check_known(const Entry& entry, const std::vector<Key>& keys) {
  const auto has_key = [&](const auto& test) { return std::ranges::any_of(keys, test); };
  if (has_key([&](const Key& key) { return belongs(entry, key); })) return;
  const auto fail = [&](const std::string& where, const std::string& fault) {
    throw std::invalid_argument(where + ": " + fault);
  };
  const auto inner = std::ranges::find_if(
      keys, [&](const Key& key) { return key.name.starts_with(entry.key + "."); });
  if (inner != keys.end()) {
    if (entry.values.empty()) return;
    fail(entry.where, fmt::format("{} is a section, and takes no value. Did you mean \"{}\"?",
                                  entry.key, inner->name));
  }
  if (leaf(entry.key).find_first_not_of("0123456789") == std::string::npos &&
      entry.values.empty()) {
    fail(entry.where,
         fmt::format("\"{}\" stands as a key. Inside braces a comma ends a value, so write "
                     "a number with a point, as in lr: 0.001.",
                     entry.key));
  }
  const std::string section = entry.key.substr(0, entry.key.find('.'));
  const bool known_section =
      has_key([&](const Key& key) { return (key.name + ".").starts_with(section + "."); });
  if (!known_section && entry.in_template) return;
  fail(known_section ? entry.where : entry.section_where,
       fmt::format("there is no key \"{:.200}\". Did you mean \"{}\"?", entry.key,
                   nearest_key(entry.key, keys)));
}

// An override replaces what the file has under its key, and what stands instead of it.
void apply_overrides(std::vector<Entry>& entries, const std::vector<Entry>& overrides) {
  const std::map<std::string, std::string> instead{
      {"train.epochs", "train.max_steps"},
      {"schedule.warmup_steps", "schedule.warmup_epochs"},
      {"schedule.warmup_epochs", "schedule.warmup_steps"}};
  for (const Entry& change : overrides) {
    std::erase_if(entries, [&](const Entry& entry) {
      const bool rival = instead.contains(change.key) && instead.at(change.key) == entry.key;
      return (entry.key + ".").starts_with(change.key + ".") ||
             (rival && entry.where != kCommandLine);
    });
    entries.push_back(change);
  }
}

bool overridden(const Config& config, const std::string& key) {
  return config.origins.contains(key) && config.origins.at(key) == kCommandLine;
}

void set_key(Config& config, const Key& key, const Entry& entry) {
  const std::string before = key.show();
  const auto& condition = key.condition;
  const bool applies =
      !condition || std::ranges::count(condition->values, config.all.at(condition->selector)) > 0;
  // The file was written for the choice that the command line has replaced.
  if (!applies && overridden(config, condition->selector) && entry.where != kCommandLine) return;
  config.origins[key.name] = entry.where;
  try {
    key.set(entry);
  } catch (const BadValue& fault) {
    config.refuse(key.name, fault.what());
  }
  if (applies || key.show() == before) return;
  const std::string fault =
      fmt::format("it has no effect with {} {}. It goes with: {}.", condition->selector,
                  config.all.at(condition->selector), fmt::join(condition->values, ", "));
  if (key.name != "data.image_size" && key.name != "dpo.beta") config.refuse(key.name, fault);
  config.notes.push_back(fmt::format("{}: {}: {}", entry.where, key.name, fault));
}

// A relative path is taken from the working folder, or if nothing is there, from the file's.
void locate(const Config& config, const std::string& key, Config::Path& path) {
  if (path.empty()) return;
  std::error_code absent;
  const auto beside_file = config.file.parent_path() / path;
  if (!exists(path, absent) && !overridden(config, key) && exists(beside_file, absent))
    path = beside_file;
  if (!exists(path, absent))
    config.refuse(key, fmt::format("there is no \"{}\". Check the path.", path.string()));
}

void check_together(const Config& c) {
  const auto require = [&](bool condition, const std::string& key, const std::string& fault) {
    if (!condition) c.refuse(key, fault);
  };
  const bool language = c.task != "classify";
  require(language == (c.model.name == "causal_lm"), "model.name",
          "causal_lm goes with the tasks sft and dpo, and the others with classify.");
  require(language == (c.data.format == "jsonl"), "data.format",
          "jsonl goes with the tasks sft and dpo, and the others with classify.");
  require(!language || !c.model.weights.empty(), "model.weights",
          "causal_lm needs the folder of a Hugging Face model.");
  require(!c.model.depths || (!c.model.depths->empty() && c.model.depths->size() <= 8),
          "model.depths", "give from 1 to 8 stages, as in [2, 2, 8, 2].");
  require(c.optimizer.betas.size() == 2, "optimizer.betas", "give two, as in [0.9, 0.999].");
  require(!c.optimizer.nesterov || c.optimizer.momentum > 0, "optimizer.nesterov",
          "it needs a momentum above 0.");
  require(c.schedule.warmup_steps == 0 || c.schedule.warmup_epochs == 0, "schedule.warmup_epochs",
          "set this or warmup_steps, and not both.");
  require(c.schedule.start_lr <= c.optimizer.lr, "schedule.start_lr",
          "it is above optimizer.lr, which is the peak.");
  require(c.schedule.final_lr <= c.optimizer.lr, "schedule.final_lr",
          "it is above optimizer.lr, which is the peak.");
  require(c.train.precision != "fp16" || c.model.dtype == "fp32", "train.precision",
          "fp16 goes with model.dtype fp32. Use bf16 for both.");
  require(!c.model.lora_targets.empty(), "model.lora.targets",
          "name a layer, as in [q_proj, v_proj].");
}

}  // namespace

void Config::refuse(const std::string& key, const std::string& fault) const {
  throw std::invalid_argument(fmt::format(
      "{}: {}: {}", origins.contains(key) ? origins.at(key) : file.string(), key, fault));
}

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                   const ModelNames& models) {
  Config config;
  config.file = file;
  const std::vector<Key> keys = keys_of(config, models);
  std::vector<Entry> entries = parse_entries(io::InputFile(file).read_all(kLongestConfig), file);
  const auto format = std::ranges::find(entries, "data.format", &Entry::key);
  const std::vector<std::string> format_in_file =
      format != entries.end() ? format->values : std::vector<std::string>();
  for (const std::string& argument : overrides) apply_overrides(entries, parse_override(argument));
  for (const Entry& entry : entries) check_known(entry, keys);

  for (const Key& key : keys) {
    if (key.name == "data.format" && config.task != "classify") config.data.format = "jsonl";
    for (const Entry& entry : entries) {
      if (belongs(entry, key)) set_key(config, key, entry);
    }
    if (key.name == "model.name" && config.model.name.empty()) {
      config.refuse(key.name, "it is not set. Name a model, such as resnet18.");
    }
    config.all[key.name] = key.show();
    if (key.fixed) config.fixed[key.name] = key.show();
  }
  // The file's validation data is in the file's format.
  if (overridden(config, "data.format") && !overridden(config, "data.val") &&
      !format_in_file.empty() && format_in_file[0] != config.data.format) {
    config.data.val.clear();
  }
  // Any of LoRA's settings asks for LoRA.
  if (!config.model.lora_rank && (config.origins.contains("model.lora.alpha") ||
                                  config.origins.contains("model.lora.targets"))) {
    config.model.lora_rank = 8;
  }
  check_together(config);
  locate(config, "data.train", config.data.train);
  locate(config, "data.val", config.data.val);
  locate(config, "model.weights", config.model.weights);
  return config;
}

}  // namespace lockstep::trainer
