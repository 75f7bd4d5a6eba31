#include "unknown_keys.h"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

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

// With its dot, or empty at the top.
std::string_view section_of(std::string_view key) { return key.substr(0, key.rfind('.') + 1); }

// A slip of the hand changes no more than about one letter in four.
bool resembles(std::string_view typed, std::string_view word) {
  return edit_distance(typed, word) <= (std::min(typed.size(), word.size()) + 1) / 4;
}

// The key that was probably meant: a misspelt one, or else the same word in another section.
std::optional<std::string> meant_key(const std::string& unknown,
                                     const std::list<Declaration>& keys) {
  std::set<std::tuple<bool, size_t, size_t, std::string>> ranked;
  const std::string_view typed = leaf(unknown);
  const auto consider = [&](std::string_view word, const std::string& key) {
    const bool in_place = resembles(section_of(unknown), section_of(key));
    // Many sections have a name, and short words resemble each other by chance.
    const bool stands_alone = typed != "name" && (typed == word || typed.size() > 5);
    if (resembles(typed, word) && (in_place || stands_alone))
      ranked.emplace(!in_place, edit_distance(typed, word), edit_distance(unknown, key), key);
  };
  for (const Declaration& key : keys) consider(leaf(key.name), key.name);
  for (const auto& [word, key] : kOtherNames) consider(word, key);
  if (ranked.empty()) return {};
  return std::get<std::string>(*ranked.begin());
}

// What there is in `section`, or in the nearest section around it that exists.
std::string list_keys(std::string_view section, const std::list<Declaration>& keys) {
  std::set<std::string> names;
  while (true) {
    for (const Declaration& key : keys) {
      if (key.name.starts_with(section))
        names.insert(key.name.substr(0, key.name.find('.', section.size())).substr(section.size()));
    }
    if (section.empty()) return fmt::format("The top level has {}.", fmt::join(names, ", "));
    section.remove_suffix(1);
    if (!names.empty())
      return fmt::format("The section {} has {}.", section, fmt::join(names, ", "));
    section = section_of(section);
  }
}

}  // namespace

void check_known(const Entry& entry, const std::list<Declaration>& keys) {
  const auto has_key = [&](const auto& test) { return std::ranges::any_of(keys, test); };
  if (has_key([&](const Declaration& key) { return belongs(entry, key); })) return;
  const auto fail = [&](const std::string& where, const std::string& fault) {
    throw std::invalid_argument(where + ": " + fault);
  };
  if (has_key([&](const Declaration& key) { return key.name.starts_with(entry.key + "."); })) {
    if (entry.values.empty()) return;
    const std::string name = entry.key + ".name";
    fail(entry.where, fmt::format("{} is a section, and takes no value. {}", entry.key,
                                  has_key([&](const Declaration& key) { return key.name == name; })
                                      ? fmt::format("Did you mean \"{}\"?", name)
                                      : list_keys(entry.key + ".", keys)));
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
  const auto meant = meant_key(entry.key, keys);
  fail(known_section ? entry.where : entry.section_where,
       fmt::format("there is no key \"{:.200}\". {}", entry.key,
                   meant ? fmt::format("Did you mean \"{}\"?", *meant)
                         : list_keys(section_of(entry.key), keys)));
}

}  // namespace lockstep::trainer
