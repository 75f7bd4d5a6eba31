#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include <lockstep/export.h>

namespace lockstep::trainer {

/// Names of the user's own choice, each with a number, in the order of the config.
using NumberMap = std::vector<std::pair<std::string, double>>;

namespace detail {

template <class... Scalar>
using PointerTo = std::variant<Scalar*..., std::optional<Scalar>*..., std::vector<Scalar>*...,
                               std::optional<std::vector<Scalar>>*..., NumberMap*>;
using Variable = PointerTo<bool, int64_t, double, std::string, std::filesystem::path>;

struct Range {
  double least = -1e12;
  double most = 1e12;
  bool above_least = false;
  bool below_most = false;
};

struct Condition {
  std::string selector;
  std::vector<std::string> values;
};

struct Declaration {
  std::string name;
  Variable variable;
  std::vector<Condition> conditions;
  Range range = {};
  std::vector<std::string> choices = {};
  bool is_input = false;
  bool is_fixed = false;
  bool is_saved = false;
  std::string former_value = {};
};

}  // namespace detail

/// The rules for one config key. Those for values apply to each element of a list.
class Key {
 public:
  /// For lockstep's own use.
  explicit Key(detail::Declaration& declaration) : key_(&declaration) {}

  Key at_least(double least) const { return set(key_->range.least, least); }
  Key at_most(double most) const { return set(key_->range.most, most); }
  Key above(double least) const { return at_least(least).set(key_->range.above_least, true); }
  Key below(double most) const { return at_most(most).set(key_->range.below_most, true); }
  Key one_of(std::vector<std::string> words) const { return set(key_->choices, std::move(words)); }

  /// A path that must exist. A relative one may also start from the config's folder.
  Key input() const { return set(key_->is_input, true); }
  /// A run that resumes must not change it.
  Key fixed() const { return set(key_->is_fixed, true); }
  /// Saved weights carry its value, which `eval` and `predict` take unless the config sets the key.
  Key saved_with_weights() const { return set(key_->is_saved, true); }
  /// The value, such as "false", for runs and weights that were stored before they recorded this
  /// key. Give it if the default would change their results.
  Key formerly(std::string value) const { return set(key_->former_value, std::move(value)); }

  /// It applies only while another key has one of these values. Setting it otherwise is an error.
  Key when(std::string other, std::vector<std::string> values) const {
    key_->conditions.push_back({std::move(other), std::move(values)});
    return *this;
  }

 private:
  template <class T>
  Key set(T& rule, T value) const {
    rule = std::move(value);
    return *this;
  }

  detail::Declaration* key_;
};

/// Where a task, a model or a callback declares its config keys.
///
///     keys.add("restore.patch", &patch_).at_least(8);
class Keys {
 public:
  /// For lockstep's own use.
  Keys(std::list<detail::Declaration>& all, std::vector<detail::Condition> conditions)
      : all_(all), conditions_(std::move(conditions)) {}

  /// Binds a dotted name to a variable, whose value is the default. That is a bool, an int64_t, a
  /// double, a string or a path, a vector of one of these, an optional of any of those, or a
  /// NumberMap. A name may be bound to a scalar, a vector and a map at once: the config's value
  /// then goes to the one of its own form.
  Key add(std::string name, detail::Variable variable) {
    return Key(all_.emplace_back(detail::Declaration{std::move(name), variable, conditions_}));
  }

 private:
  std::list<detail::Declaration>& all_;
  std::vector<detail::Condition> conditions_;
};

/// The checked config of a job. lockstep implements it.
class LOCKSTEP_API Config {
 public:
  virtual ~Config() = default;

  /// The value of any key that applies, as the type that it was declared with. Another key or type
  /// throws std::logic_error.
  template <class T>
  const T& get(const std::string& key) const {
    const detail::Variable held = variable(key);
    if (const auto* const value = std::get_if<T*>(&held)) return **value;
    throw std::logic_error("the key " + key + " was declared with another type than Config::get " +
                           "asks for. A key that may be unset is a std::optional.");
  }

  /// Whether the file, the command line, the weights or the resumed run gave that key a value.
  virtual bool is_set(const std::string& key) const = 0;

  /// For a path inside that key's value: it starts from the working folder, or if nothing is there,
  /// from the config's. A resume notices a change to what is there.
  virtual std::filesystem::path locate(const std::string& key,
                                       const std::filesystem::path& path) const = 0;

  /// Throws std::invalid_argument: "FILE:LINE: key: fault".
  [[noreturn]] void refuse(const std::string& key, const std::string& fault) const {
    throw std::invalid_argument(origin(key) + ": " + key + ": " + fault);
  }

 private:
  virtual detail::Variable variable(const std::string& key) const = 0;
  virtual std::string origin(const std::string& key) const = 0;
};

}  // namespace lockstep::trainer
