#pragma once

#include <functional>

#include <lockstep/trainer/config/config.h>
#include <lockstep/trainer/config/entries.h>

namespace lockstep::trainer {

/// A key, bound to its member of a `Config`.
struct Key {
  /// The key matters only while `selector` has one of these values.
  struct Condition {
    std::string selector;
    std::vector<std::string> values;
  };

  std::string name;
  /// Throws BadValue.
  std::function<void(const Entry&)> set;
  std::function<std::string()> show;
  std::optional<Condition> condition = {};
  /// A resumed run must not change it.
  bool fixed = false;
};

/// Selectors come before the keys that depend on them.
std::vector<Key> keys_of(Config& config, const ModelNames& models);

/// The one key whose value is a section with keys of the user's own.
inline constexpr std::string_view kLrScales = "optimizer.lr_scales";

}  // namespace lockstep::trainer
