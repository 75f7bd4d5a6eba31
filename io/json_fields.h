#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::io {

/// Throws std::invalid_argument, with the path, unless the file holds a JSON object.
inline Json read_json_object(const std::filesystem::path& path) {
  const InputFile file(path);
  try {
    const Json json = parse_json(file.read_all(16 << 20));
    if (json.is_object()) return json;
    file.refuse("it is not a JSON object.");
  } catch (const Json::exception& error) {
    file.refuse(fmt::format("it is not JSON ({}).", describe(error)));
  }
}

/// An object in another tool's config file. It remembers which keys were asked for, so that
/// `refuse_the_rest` can name those that nobody understood. A key that is null counts as absent.
class JsonFields {
 public:
  /// `remedy` ends the error for a value that asks for what lockstep lacks.
  JsonFields(const std::filesystem::path& path, std::string remedy)
      : JsonFields(path, std::move(remedy), read_json_object(path)) {}

  const Json& json() const { return json_; }

  bool has(const std::string& key) {
    known_.insert(key);
    return json_.contains(key) && !json_[key].is_null();
  }
  bool is_null(const std::string& key) { return !has(key) && json_.contains(key); }

  /// It is empty if the key is absent.
  JsonFields inner(const std::string& key) {
    if (has(key) && !json_[key].is_object()) refuse_value(key);
    return {path_, remedy_, has(key) ? json_[key] : Json::object()};
  }

  template <class T>
  T get(const std::string& key, std::optional<T> fallback = {}) {
    if (!has(key) && fallback) return *fallback;
    if (!has(key)) refuse(fmt::format("it has no \"{}\".", key));
    if (std::is_same_v<T, int64_t> && json_[key].is_number_float() &&
        !(std::abs(json_[key].get<double>()) < 1e18 && json_[key] == json_[key].get<int64_t>()))
      refuse_value(key);
    try {
      return json_[key].get<T>();
    } catch (const Json::exception&) {
      refuse_value(key);
    }
  }

  /// The key may be absent or have one of these values.
  void allow(const std::string& key, const std::vector<Json>& values) {
    if (!has(key) || std::ranges::count(values, json_[key]) > 0) return;
    refuse(fmt::format("\"{}\" is {:.60}, which lockstep does not support.{} {}", key,
                       to_text(json_[key]),
                       values.empty() ? "" : " It takes " + to_text(Json(values)) + ".", remedy_));
  }

  /// No value of these keys changes the result.
  void harmless(const std::set<std::string>& keys) { known_.insert(keys.begin(), keys.end()); }
  const std::set<std::string>& known() const { return known_; }

  /// Keys that start with an underscore or end in "_version" only tell where the file came from.
  void refuse_the_rest() const {
    std::vector<std::string> unknown;
    for (const auto& [key, value] : json_.items()) {
      if (!value.is_null() && !known_.contains(key) && !key.starts_with('_') &&
          !key.ends_with("_version"))
        unknown.push_back(fmt::format("\"{:.60}\"", key));
    }
    if (unknown.empty()) return;
    refuse(fmt::format(
        "lockstep does not know {:.600}, which may change the result. Remove from the file what "
        "does not.",
        fmt::format("{}", fmt::join(unknown, ", "))));
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    throw std::invalid_argument(path_.string() + ": " + fault);
  }

 private:
  JsonFields(std::filesystem::path path, std::string remedy, Json json)
      : path_(std::move(path)), remedy_(std::move(remedy)), json_(std::move(json)) {}

  [[noreturn]] void refuse_value(const std::string& key) const {
    refuse(fmt::format("\"{}\" cannot be {:.60}. Correct it.", key, to_text(json_[key])));
  }

  std::filesystem::path path_;
  std::string remedy_;
  Json json_;
  std::set<std::string> known_;
};

}  // namespace lockstep::io
