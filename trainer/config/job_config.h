#pragma once

#include <map>
#include <set>

#include <lockstep/trainer/config/variables.h>

namespace lockstep::trainer {

/// The values of keys as text, by name.
using KeyTexts = std::map<std::string, std::string>;

/// All declared keys, with their values from a file, the command line, and the weights or the run
/// that is resumed.
class JobConfig final : public Config {
 public:
  /// Declares keys that apply under these conditions.
  Keys keys(std::vector<detail::Condition> conditions = {}) {
    return {declarations_, std::move(conditions)};
  }

  /// Reads a file, and overrides such as "optimizer.lr=3e-4". The default job's file yields to what
  /// weights say, which a user's does not.
  void read(const std::filesystem::path& file, const std::vector<std::string>& overrides,
            bool is_default_job = false);
  /// After `read`: gives one key its value ahead of the others.
  void resolve(const std::string& key);
  /// After `read`: takes the keys that weights were saved with, where nothing else sets them.
  void add_saved(const std::filesystem::path& weights, const KeyTexts& metadata);
  /// After `read`: takes the values that the run in `output` began with, where nothing else sets
  /// them, and refuses a change to a fixed key.
  void add_resumed(const std::filesystem::path& output, KeyTexts settings);
  /// After `read`: takes these overrides where nothing else sets their keys.
  void add_defaults(const std::vector<std::string>& overrides);
  /// Gives all variables their values. It and the five above throw std::invalid_argument with the
  /// file, the line, the key and the nearest thing that is valid.
  void resolve_all();

  std::filesystem::path locate(const std::string& key,
                               const std::filesystem::path& path) const override;
  /// Throws unless there is something at that path.
  void require(const std::string& key, const std::filesystem::path& path) const;

  bool is_set(const std::string& key) const override { return origins_.contains(key); }
  bool is_on_command_line(const std::string& key) const { return origin(key) == kCommandLine; }

  /// Whether the key's value is a path, or a list of paths.
  bool is_path(const std::string& key) const { return !paths_in(*in_use_.at(key)).empty(); }
  /// The paths that each key holds, or that `locate` has found in it, except for the output.
  std::map<std::string, std::set<std::filesystem::path>> named_paths() const;

  /// The keys that apply, as they were given.
  const KeyTexts& all() const { return texts_; }
  /// The same, with what a task has since filled in for keys that are saved and not fixed.
  KeyTexts settled() const;
  /// The keys to be saved with weights, with any value that a task has filled in since.
  KeyTexts saved() const;
  /// Adds something that is no key to those.
  void save_too(const std::string& name, std::string text) { saved_too_[name] = std::move(text); }
  /// Lines about keys that go against the weights, or that the weights or a resume have set.
  const std::vector<std::string>& notes() const { return notes_; }
  const std::list<Declaration>& declarations() const { return declarations_; }

 private:
  detail::Variable variable(const std::string& key) const override;
  std::string origin(const std::string& key) const override;

  /// The number of its conditions that hold, from the first on.
  size_t conditions_met(const Declaration& key);
  using Forms = std::vector<const Declaration*>;
  void set(const Declaration& key, const Entry& entry);
  /// Gives the entry's value to those of a key's declarations that have its form.
  void take(const Forms& applying, const Entry& entry);
  void set_inapplicable(const Forms& forms, const Entry& entry);
  /// For a key that the config leaves unset.
  void fall_back(const Forms& applying);
  void compare_with_stored();

  std::list<Declaration> declarations_;
  std::filesystem::path file_;
  bool is_default_job_ = false;
  std::vector<Entry> entries_;
  std::optional<std::string> format_in_file_;
  std::vector<Entry> defaults_;
  /// The values of the weights or of the resumed run, and the path that messages name for them.
  KeyTexts stored_;
  std::string stored_in_;
  /// Whether the trainer wrote those, so that a key which they lack had its former value.
  bool stored_by_trainer_ = false;
  bool resumes_ = false;
  KeyTexts saved_too_;
  mutable std::map<std::string, std::set<std::filesystem::path>> located_;

  std::set<std::string> resolved_;
  /// For each key that applies, the declaration that has its value.
  std::map<std::string, const Declaration*> in_use_;
  KeyTexts texts_;
  /// Where each key that was set came from: "FILE:LINE", the command line, or `stored_in_`.
  std::map<std::string, std::string> origins_;
  std::vector<std::string> notes_;
};

}  // namespace lockstep::trainer
