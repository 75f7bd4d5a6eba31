#pragma once

#include <map>
#include <set>

#include <lockstep/trainer/config/variables.h>

namespace lockstep::trainer {

/// The values of keys as text, by name.
using KeyTexts = std::map<std::string, std::string>;

/// All declared keys, with their values from a file, the command line and the weights.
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
  /// After `read`: takes these overrides where nothing else sets their keys.
  void add_defaults(const std::vector<std::string>& overrides);
  /// Gives all variables their values. It and the four above throw std::invalid_argument with the
  /// file, the line, the key and the nearest thing that is valid.
  void resolve_all();

  std::filesystem::path locate(const std::string& key,
                               const std::filesystem::path& path) const override;
  /// Throws unless there is something at that path.
  void require(const std::string& key, const std::filesystem::path& path) const;

  bool is_set(const std::string& key) const override { return origins_.contains(key); }
  bool is_on_command_line(const std::string& key) const { return origin(key) == kCommandLine; }

  /// The keys that apply, as they were given, and those among them that a resume must not change.
  const KeyTexts& all() const { return texts_; }
  KeyTexts fixed() const;
  /// The keys to be saved with weights, with any value that a task has filled in since.
  KeyTexts saved() const;
  /// Lines about keys that have no effect, or that go against the weights.
  const std::vector<std::string>& notes() const { return notes_; }
  const std::list<Declaration>& declarations() const { return declarations_; }

 private:
  detail::Variable variable(const std::string& key) const override;
  std::string origin(const std::string& key) const override;

  /// The number of its conditions that hold, from the first on.
  size_t conditions_met(const Declaration& key);
  void set(const Declaration& key, const Entry& entry);
  void set_inapplicable(const std::vector<const Declaration*>& forms, const Entry& entry);
  void compare_with_saved();

  std::list<Declaration> declarations_;
  std::filesystem::path file_;
  bool is_default_job_ = false;
  std::vector<Entry> entries_;
  std::optional<std::string> format_in_file_;
  std::string weights_;
  KeyTexts saved_;

  std::set<std::string> resolved_;
  /// For each key that applies, the declaration that has its value.
  std::map<std::string, const Declaration*> in_use_;
  KeyTexts texts_;
  /// Where each key that was set came from: "FILE:LINE", the command line, or the weights.
  std::map<std::string, std::string> origins_;
  std::vector<std::string> notes_;
};

}  // namespace lockstep::trainer
