#include "unknown_keys.h"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>

#include <lockstep/trainer/config/values.h>

namespace lockstep::trainer {
namespace {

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

std::string nearest_key(const std::string& unknown, const std::list<Declaration>& keys) {
  // The last word counts most, so that a key in the wrong section finds its own.
  std::set<std::pair<size_t, std::string>> ranked;
  const auto consider = [&](std::string_view word, const std::string& key) {
    ranked.emplace((100 * edit_distance(leaf(unknown), word)) + edit_distance(unknown, key), key);
  };
  for (const Declaration& key : keys) consider(leaf(key.name), key.name);
  for (const auto& [word, key] : kOtherNames) consider(word, key);
  return ranked.begin()->second;
}

}  // namespace

void check_known(const Entry& entry, const std::list<Declaration>& keys) {
  const auto has_key = [&](const auto& test) { return std::ranges::any_of(keys, test); };
  if (has_key([&](const Declaration& key) { return belongs(entry, key); })) return;
  const auto fail = [&](const std::string& where, const std::string& fault) {
    throw std::invalid_argument(where + ": " + fault);
  };
  const auto inner = std::ranges::find_if(
      keys, [&](const Declaration& key) { return key.name.starts_with(entry.key + "."); });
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
      has_key([&](const Declaration& key) { return (key.name + ".").starts_with(section + "."); });
  if (!known_section && entry.in_template) return;
  fail(known_section ? entry.where : entry.section_where,
       fmt::format("there is no key \"{:.200}\". Did you mean \"{}\"?", entry.key,
                   nearest_key(entry.key, keys)));
}

}  // namespace lockstep::trainer
