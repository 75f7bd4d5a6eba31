#include "variables.h"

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
  for (const T& value : values) texts.push_back(text_of(value));
  return fmt::format("[{}]", fmt::join(texts, ", "));
}
template <class T>
std::string text_of(const std::optional<T>& value) {
  return value ? text_of(*value) : kUnset;
}

bool is_map(const Declaration& key) { return std::holds_alternative<NumberMap*>(key.variable); }

}  // namespace

bool belongs(const Entry& entry, const Declaration& key) {
  return entry.key == key.name || (is_map(key) && entry.key.starts_with(key.name + "."));
}

bool has_form_of(const Entry& entry, const Declaration& key) {
  if (is_map(key) || entry.key != key.name)
    return is_map(key) && (entry.key != key.name || entry.values.empty());
  const bool takes_list = std::visit([]<class T>(T*) { return kIsList<T>; }, key.variable);
  return takes_list == (entry.kind == Entry::Kind::list);
}

void assign(const Declaration& key, const Entry& entry) {
  std::visit([&](auto* variable) { store(*variable, entry, key); }, key.variable);
}

std::string show(const Declaration& key) {
  return std::visit([](const auto* variable) { return text_of(*variable); }, key.variable);
}

}  // namespace lockstep::trainer
