#pragma once

#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::io {

/// Reads a Python pickle as inert data. Where Python would import a name or call it, this only
/// writes down that it was asked to. Nothing in it recurses, so nesting costs no stack.
class Pickle {
 public:
  static constexpr size_t kMostValues = 5'000'000;

  struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  struct Value {
    enum class Kind {
      other,  ///< None, a float, or an integer past 64 bits
      integer,
      text,       ///< str or bytes
      sequence,   ///< a tuple, list or set, in `items`
      mapping,    ///< a dict, or an object used as one: keys and values alternate in `entries`
      name,       ///< "module.name", in `text`
      call,       ///< of the name in `text`, with the arguments in `items`
      reference,  ///< a persistent id, with its members in `items`
    };

    Kind kind = Kind::other;
    int64_t integer = 0;
    std::string_view text = {};
    const std::vector<Value*>* items = nullptr;
    std::vector<Value*>* entries = nullptr;

    /// These throw Error if the value is of another kind.
    const Value& operator[](size_t index) const;
    int64_t as_integer() const;
    std::vector<int64_t> as_integers() const;
  };

  /// Reads one pickle off the front of `bytes`, which must outlive this. Throws Error.
  explicit Pickle(std::string_view& bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& root() const { return *root_; }
  /// Every persistent id.
  const std::vector<const Value*>& references() const { return references_; }

 private:
  class Machine;

  std::deque<Value> values_;
  std::deque<std::vector<Value*>> lists_;
  std::deque<std::string> names_;
  std::vector<const Value*> references_;
  const Value* root_ = nullptr;
};

}  // namespace lockstep::io
