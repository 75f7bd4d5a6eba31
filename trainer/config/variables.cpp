#include "variables.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/trainer/config/values.h>

namespace lockstep::trainer {
namespace {

using Path = std::filesystem::path;

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;
template <class T>
constexpr bool kIsList<std::optional<T>> = kIsList<T>;

template <class T>
T parse_as(const std::string& text, const Declaration& key) {
  if constexpr (std::is_same_v<T, bool>) return to_flag(text);
  if constexpr (std::is_same_v<T, int64_t>) return to_integer(text, key.range);
  if constexpr (std::is_same_v<T, double>) return to_real(text, key.range);
  if constexpr (std::is_same_v<T, Path>) return to_path(text);
  if constexpr (std::is_same_v<T, std::string>)
    return key.choices.empty() ? text : to_choice(text, key.choices);
}

template <class T>
void store(T& variable, const Entry& entry, const Declaration& key) {
  if (entry.kind == Entry::Kind::list) throw BadValue("it takes one value, and not a list.");
  if (entry.kind == Entry::Kind::empty && !key.is_input)
    throw BadValue("it has no value. Give one, or leave the key out.");
  variable = entry.values.empty() ? T() : parse_as<T>(entry.values[0], key);
}

template <class T>
void store(std::vector<T>& variable, const Entry& entry, const Declaration& key) {
  if (entry.kind == Entry::Kind::empty)
    throw BadValue("it has no value. Give a list such as [1, 2], or [].");
  if (entry.kind == Entry::Kind::scalar && entry.values[0].find(',') != std::string::npos) {
    throw BadValue(fmt::format("a list goes in brackets: [{:.60}].", entry.values[0]));
  }
  variable.clear();
  for (const std::string& value : entry.values) variable.push_back(parse_as<T>(value, key));
}

void store(NumberMap& variable, const Entry& entry, const Declaration& key) {
  if (entry.key != key.name)
    return store(variable.emplace_back(entry.key.substr(key.name.size() + 1), 0).second, entry,
                 key);
  if (!entry.values.empty()) throw BadValue("it takes names with numbers, such as {\"fc.*\": 10}.");
  variable.clear();
}

template <class T>
void store(std::optional<T>& variable, const Entry& entry, const Declaration& key) {
  variable.reset();
  if (entry.kind != Entry::Kind::empty) store(variable.emplace(), entry, key);
}

template <class T>
std::string text_of(const T& value) {
  return fmt::format("{}", value);
}
std::string text_of(const std::string& word) { return word.empty() ? kUnset : word; }
std::string text_of(const Path& path) { return text_of(path.string()); }
std::string text_of(const NumberMap& map) { return fmt::format("{}", map); }
template <class T>
std::string text_of(const std::vector<T>& values) {
  std::vector<std::string> texts;
  for (const T& value : values) {
    std::string& text = texts.emplace_back(text_of(value));
    if (text.find(", ") != std::string::npos || text.starts_with('"') || text.starts_with("(\""))
      text = (std::ostringstream() << std::quoted(text)).str();
  }
  return fmt::format("[{}]", fmt::join(texts, ", "));
}
template <class T>
std::string text_of(const std::optional<T>& value) {
  return value ? text_of(*value) : kUnset;
}

bool is_map(const Declaration& key) { return std::holds_alternative<NumberMap*>(key.variable); }

bool is_list(const Declaration& key) {
  return std::visit([]<class T>(T*) { return kIsList<T>; }, key.variable);
}

bool may_be_unset(const Declaration& key) {
  const auto is_optional = []<class T>(T*) { return requires(T value) { value.has_value(); }; };
  return key.is_input || std::visit(is_optional, key.variable);
}

// From the inside of `[a, "b, c"]`.
std::vector<std::string> elements_of(std::string_view text) {
  std::vector<std::string> elements;
  while (!text.empty()) {
    size_t end = std::min(text.find(", "), text.size());
    std::string& element = elements.emplace_back(text.substr(0, end));
    if (text.starts_with('"')) {
      std::istringstream stream{std::string(text)};
      stream >> std::quoted(element);
      end = std::min<size_t>(stream.tellg(), text.size());
    }
    text.remove_prefix(std::min(end + 2, text.size()));
  }
  return elements;
}

// From the inside of `[("a", 1), ("b", 2)]`. The first entry clears the map.
std::vector<Entry> members_of(const std::string& text, const std::string& key) {
  std::vector<Entry> entries{{.key = key}};
  std::istringstream stream(text);
  std::string name;
  std::string number;
  while (stream.ignore(3, '(') >> std::quoted(name) &&
         std::getline(stream.ignore(2), number, ')')) {
    entries.push_back(
        {.key = fmt::format("{}.{}", key, name), .kind = Entry::Kind::scalar, .values = {number}});
  }
  return entries;
}

void add_paths(auto& /*other*/, std::vector<Path*>& /*paths*/) {}
void add_paths(Path& path, std::vector<Path*>& paths) {
  if (!path.empty()) paths.push_back(&path);
}
void add_paths(std::vector<Path>& list, std::vector<Path*>& paths) {
  for (Path& path : list) add_paths(path, paths);
}
template <class T>
void add_paths(std::optional<T>& value, std::vector<Path*>& paths) {
  if (value) add_paths(*value, paths);
}

}  // namespace

bool belongs(const Entry& entry, const Declaration& key) {
  return entry.key == key.name || (is_map(key) && entry.key.starts_with(key.name + "."));
}

bool has_form_of(const Entry& entry, const Declaration& key) {
  if (is_map(key) || entry.key != key.name)
    return is_map(key) && (entry.key != key.name || entry.values.empty());
  return is_list(key) == (entry.kind == Entry::Kind::list);
}

void assign(const Declaration& key, const Entry& entry) {
  std::visit([&](auto* variable) { store(*variable, entry, key); }, key.variable);
}

std::string show(const Declaration& key) {
  return std::visit([](const auto* variable) { return text_of(*variable); }, key.variable);
}

std::vector<Entry> entries_for(const std::string& shown,
                               const std::vector<const Declaration*>& forms) {
  const std::string& key = forms[0]->name;
  const auto has_form = [&](const auto& test) {
    return std::ranges::any_of(forms, [&](const Declaration* form) { return test(*form); });
  };
  if (shown == kUnset) return std::vector<Entry>(may_be_unset(*forms[0]) ? 1 : 0, {.key = key});
  if (shown.starts_with('[') && shown.ends_with(']')) {
    const std::string inside = shown.substr(1, shown.size() - 2);
    if (has_form(is_map) && (inside.starts_with("(\"") || !has_form(is_list)))
      return members_of(inside, key);
    if (has_form(is_list))
      return {{.key = key, .kind = Entry::Kind::list, .values = elements_of(inside)}};
  }
  return {{.key = key, .kind = Entry::Kind::scalar, .values = {shown}}};
}

bool takes_text(const Declaration& key) {
  const auto is_text = []<class T>(T*) {
    return std::is_same_v<T, std::string> || std::is_same_v<T, std::optional<std::string>> ||
           std::is_same_v<T, Path> || std::is_same_v<T, std::optional<Path>>;
  };
  return key.choices.empty() && std::visit(is_text, key.variable);
}

std::vector<Path*> paths_in(const Declaration& key) {
  std::vector<Path*> paths;
  std::visit([&](auto* variable) { add_paths(*variable, paths); }, key.variable);
  return paths;
}

}  // namespace lockstep::trainer
