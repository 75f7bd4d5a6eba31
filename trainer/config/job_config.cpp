#include "job_config.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/config/unknown_keys.h>
#include <lockstep/trainer/config/values.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestConfig = 1 << 20;

// Whether the first key, if it is given, stands instead of the second.
bool displaces(const std::string& given, const std::string& other) {
  const std::map<std::string, std::string> instead{
      {"train.epochs", "train.max_steps"},
      {"schedule.warmup_steps", "schedule.warmup_epochs"},
      {"schedule.warmup_epochs", "schedule.warmup_steps"}};
  return instead.contains(given) && instead.at(given) == other;
}

// A run may resume on another machine, so it does not keep these.
bool describes_machine(const std::string& key) {
  return key == "data.workers" || key == "distributed.backend" || key == "distributed.timeout_s";
}

// An override replaces what the file has under its key, and what stands instead of it.
void apply_overrides(std::vector<Entry>& entries, const std::vector<Entry>& overrides) {
  for (const Entry& change : overrides) {
    std::erase_if(entries, [&](const Entry& entry) {
      return (entry.key + ".").starts_with(change.key + ".") ||
             (displaces(change.key, entry.key) && entry.where != kCommandLine);
    });
    entries.push_back(change);
  }
}

}  // namespace

void JobConfig::read(const fs::path& file, const std::vector<std::string>& overrides,
                     bool is_default_job) {
  file_ = file;
  is_default_job_ = is_default_job;
  entries_ = parse_entries(io::InputFile(file).read_all(kLongestConfig), file);
  const auto format = std::ranges::find(entries_, "data.format", &Entry::key);
  if (format != entries_.end() && !format->values.empty()) format_in_file_ = format->values[0];
  std::set<std::string> text_keys;
  for (const Declaration& key : declarations_) text_keys.insert(key.name);
  for (const Declaration& key : declarations_) {
    if (!takes_text(key)) text_keys.erase(key.name);
  }
  for (const std::string& argument : overrides)
    apply_overrides(entries_, parse_override(argument, text_keys));
  for (const Entry& entry : entries_) check_known(entry, declarations_);
}

void JobConfig::add_saved(const fs::path& weights, const KeyTexts& metadata) {
  stored_in_ = weights;
  stored_by_trainer_ = metadata.contains("step");
  for (const Declaration& key : declarations_) {
    if (key.is_saved && metadata.contains(key.name)) stored_[key.name] = metadata.at(key.name);
  }
  std::erase_if(entries_, [&](const Entry& entry) {
    return is_default_job_ && stored_.contains(entry.key) && entry.where != kCommandLine;
  });
}

void JobConfig::add_resumed(const fs::path& output, KeyTexts settings) {
  stored_in_ = "the run in " + output.string();
  stored_by_trainer_ = resumes_ = true;
  stored_ = std::move(settings);
}

void JobConfig::add_defaults(const std::vector<std::string>& overrides) {
  for (const std::string& text : overrides) {
    for (Entry& entry : parse_override(text)) {
      entry.where = file_;
      defaults_.push_back(std::move(entry));
    }
  }
}

size_t JobConfig::conditions_met(const Declaration& key) {
  size_t met = 0;
  for (const auto& [selector, values] : key.conditions) {
    resolve(selector);
    if (!texts_.contains(selector) || std::ranges::count(values, texts_[selector]) == 0) break;
    ++met;
  }
  return met;
}

void JobConfig::set(const Declaration& key, const Entry& entry) {
  origins_[key.name] = entry.where;
  try {
    assign(key, entry);
  } catch (const BadValue& fault) {
    // It may be a choice that another task has.
    for (const Declaration& other : declarations_) {
      const size_t met = other.name == key.name ? conditions_met(other) : other.conditions.size();
      if (met == other.conditions.size() || entry.values.empty() ||
          std::ranges::count(other.choices, entry.values[0]) == 0)
        continue;
      refuse(key.name, fmt::format("{} goes with {} {}. Here the choices are: {}.", entry.values[0],
                                   other.conditions[met].selector, other.conditions[met].values[0],
                                   fmt::join(key.choices, ", ")));
    }
    refuse(key.name, fault.what());
  }
}

void JobConfig::take(const Forms& applying, const Entry& entry) {
  Forms takers;
  std::ranges::copy_if(applying, std::back_inserter(takers),
                       [&](const Declaration* key) { return has_form_of(entry, *key); });
  if (takers.empty()) takers.push_back(applying[0]);
  for (const Declaration* key : takers) set(*key, entry);
  in_use_[applying[0]->name] = takers[0];
}

void JobConfig::fall_back(const Forms& applying) {
  const Declaration& key = *applying[0];
  const bool keeps = resumes_ && !describes_machine(key.name);
  std::optional<std::string> stored;
  if (stored_by_trainer_ && (resumes_ || key.is_saved) && !key.former_value.empty())
    stored = key.former_value;
  if (stored_.contains(key.name) && keeps == resumes_) stored = stored_.at(key.name);
  // A run that has not recorded a key is older than any task's default for it.
  for (const Entry& entry : defaults_) {
    const auto is_its = [&](const Declaration* form) { return belongs(entry, *form); };
    if ((stored || !keeps) && std::ranges::any_of(applying, is_its)) take(applying, entry);
  }
  // A value from the weights counts as set even if it is the default.
  if (!stored || (*stored == show(*in_use_[key.name]) && (resumes_ || *stored == kUnset))) return;
  for (Entry& entry : entries_for(*stored, applying)) {
    entry.where = stored_in_;
    take(applying, entry);
  }
}

void JobConfig::set_inapplicable(const Forms& forms, const Entry& entry) {
  const Declaration& key = **std::ranges::max_element(forms, {}, [&](const Declaration* form) {
    return std::pair(has_form_of(entry, *form), conditions_met(*form));
  });
  // The file was written for a choice that the command line or the weights have replaced.
  const auto is_replaced = [&](const detail::Condition& condition) {
    return is_on_command_line(condition.selector) ||
           (is_default_job_ && origin(condition.selector) == stored_in_);
  };
  if (entry.where != kCommandLine && std::ranges::any_of(key.conditions, is_replaced)) return;
  const std::string before = show(key);
  set(key, entry);
  if (show(key) == before) return;

  const std::string& selector = key.conditions[conditions_met(key)].selector;
  std::set<std::string> goes_with;
  for (const Declaration* form : forms) {
    for (const detail::Condition& condition : form->conditions) {
      if (condition.selector == selector)
        goes_with.insert(condition.values.begin(), condition.values.end());
    }
  }
  refuse(key.name, fmt::format("it has no effect with {} {}. It goes with: {}.", selector,
                               texts_.contains(selector) ? texts_[selector] : kUnset,
                               fmt::join(goes_with, ", ")));
}

void JobConfig::resolve(const std::string& name) {
  if (!resolved_.insert(name).second) return;
  Forms forms;
  Forms applying;
  for (const Declaration& key : declarations_) {
    if (key.name != name) continue;
    forms.push_back(&key);
    if (conditions_met(key) == key.conditions.size()) applying.push_back(&key);
  }
  if (!applying.empty()) in_use_[name] = applying[0];
  for (const Entry& entry : entries_) {
    const auto is_its = [&](const Declaration* key) { return belongs(entry, *key); };
    if (std::ranges::none_of(forms, is_its)) continue;
    if (std::ranges::none_of(applying, is_its)) {
      if (!applying.empty()) refuse(name, "it takes a value here, and not a map.");
      set_inapplicable(forms, entry);
      continue;
    }
    take(applying, entry);
  }
  if (applying.empty()) return;
  const auto is_rival = [&](const Entry& entry) { return displaces(entry.key, name); };
  if (!is_set(name) && std::ranges::none_of(entries_, is_rival)) fall_back(applying);
  const Declaration& key = *in_use_[name];
  texts_[name] = show(key);
  if (resumes_ && key.is_fixed && stored_.contains(name) && stored_[name] != texts_[name]) {
    refuse(name, fmt::format("it is {}, but {} has {}. Change it back to resume, or choose another "
                             "output to start afresh.",
                             texts_[name], stored_in_, stored_[name]));
  }
  if (!key.choices.empty() && std::holds_alternative<std::string*>(key.variable) &&
      texts_[name] == kUnset)
    refuse(name, fmt::format("it is not set. The choices are: {}.", fmt::join(key.choices, ", ")));
}

void JobConfig::resolve_all() {
  // The file's validation data is in the file's format.
  resolve("data.format");
  if (format_in_file_ && texts_.contains("data.format") &&
      texts_["data.format"] != *format_in_file_ &&
      (is_on_command_line("data.format") || origin("data.format") == stored_in_)) {
    std::erase_if(entries_, [](const Entry& entry) {
      return entry.key == "data.val" && entry.where != kCommandLine;
    });
  }
  for (const Declaration& key : declarations_) resolve(key.name);
  for (const auto& [name, key] : in_use_) {
    if (!key->is_input) continue;
    for (fs::path* path : paths_in(*key)) {
      *path = locate(name, *path);
      require(name, *path);
    }
  }
  compare_with_stored();
}

void JobConfig::compare_with_stored() {
  std::vector<std::string> taken;
  for (const auto& [name, text] : texts_) {
    if (origin(name) == stored_in_) {
      taken.push_back(fmt::format("{} {}", name, text));
    } else if (!resumes_ && is_set(name) && stored_.contains(name) && stored_[name] != text) {
      notes_.push_back(fmt::format("{}{} is {}, as {} says, but the weights were trained with {}.",
                                   in_use_[name]->is_fixed ? "" : "warning: ", name, text,
                                   origin(name), stored_[name]));
    }
  }
  if (taken.empty()) return;
  notes_.push_back(fmt::format("{}: {}.", resumes_ ? "Kept as the run began" : "From the weights",
                               fmt::join(taken, ", ")));
}

fs::path JobConfig::locate(const std::string& key, const fs::path& path) const {
  if (path.empty()) return path;
  const fs::path beside_file = file_.parent_path() / path;
  const bool is_beside =
      !is_on_command_line(key) && !io::is_there(path) && io::is_there(beside_file);
  return *located_[key].insert(is_beside ? beside_file : path).first;
}

std::map<std::string, std::set<fs::path>> JobConfig::named_paths() const {
  auto named = located_;
  for (const auto& [name, key] : in_use_) {
    for (const fs::path* path : paths_in(*key)) named[name].insert(*path);
  }
  named.erase("output");
  return named;
}

void JobConfig::require(const std::string& key, const fs::path& path) const {
  if (!io::is_there(path))
    refuse(key, fmt::format("there is no \"{}\". Check the path.", path.string()));
}

KeyTexts JobConfig::settled() const {
  KeyTexts texts = texts_;
  for (const auto& [name, key] : in_use_) {
    if (key->is_saved && !key->is_fixed && texts[name] == kUnset) texts[name] = show(*key);
  }
  return texts;
}

KeyTexts JobConfig::saved() const {
  KeyTexts texts = saved_too_;
  for (const auto& [name, key] : in_use_) {
    if (key->is_saved) texts[name] = show(*key);
  }
  return texts;
}

detail::Variable JobConfig::variable(const std::string& key) const {
  if (!in_use_.contains(key))
    throw std::logic_error(fmt::format("the key {} does not apply to this job.", key));
  return in_use_.at(key)->variable;
}

std::string JobConfig::origin(const std::string& key) const {
  return origins_.contains(key) ? origins_.at(key) : file_.string();
}

}  // namespace lockstep::trainer
