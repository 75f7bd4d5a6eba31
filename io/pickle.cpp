#include "pickle.h"

#include <cstring>
#include <unordered_map>

namespace lockstep::io {

using Value = Pickle::Value;
using Kind = Value::Kind;

const Value& Value::operator[](size_t index) const {
  if (items == nullptr || index >= items->size()) throw Error("a tuple is too short");
  return *(*items)[index];
}

int64_t Value::as_integer() const {
  if (kind != Kind::integer) throw Error("an integer was expected");
  return integer;
}

std::vector<int64_t> Value::as_integers() const {
  if (items == nullptr || items->size() > 32) throw Error("a shape was expected");
  std::vector<int64_t> integers;
  for (const Value* item : *items) integers.push_back(item->as_integer());
  return integers;
}

// The opcodes of protocols 2 to 5, as Python's pickletools documents them.
class Pickle::Machine {
 public:
  Machine(Pickle& pickle, std::string_view& bytes) : pickle_(pickle), bytes_(bytes) {}

  const Value* run() {
    for (auto opcode = number<uint8_t>(); opcode != '.'; opcode = number<uint8_t>()) {
      if (!push_scalar(opcode) && !build_container(opcode) && !refer(opcode) &&
          !keep_books(opcode)) {
        throw Error("it has the unknown opcode " + std::to_string(opcode));
      }
      if (stack_.size() + marks_.size() + memo_.size() > 2 * kMostValues) too_large();
    }
    return pop();
  }

 private:
  bool push_scalar(uint8_t opcode) {
    switch (opcode) {
      case 'N':
        return push({});
      case 'G':
        return take(8), push({});
      case 0x88:
        return push({Kind::integer, 1});
      case 0x89:
        return push({Kind::integer, 0});
      case 'K':
        return push({Kind::integer, number<uint8_t>()});
      case 'M':
        return push({Kind::integer, number<uint16_t>()});
      case 'J':
        return push({Kind::integer, number<int32_t>()});
      case 0x8a:
        return push_long(take(number<uint8_t>()));
      case 0x8b:
        return push_long(take(number<uint32_t>()));
      case 'U':
      case 'C':
      case 0x8c:
        return push({Kind::text, 0, take(number<uint8_t>())});
      case 'T':
      case 'B':
      case 'X':
        return push({Kind::text, 0, take(number<uint32_t>())});
      case 0x8d:
      case 0x8e:
      case 0x96:
        return push({Kind::text, 0, take(number<uint64_t>())});
      default:
        return false;
    }
  }

  bool build_container(uint8_t opcode) {
    switch (opcode) {
      case ')':
      case ']':
      case 0x8f:
        return push_sequence(0);
      case 0x85:
      case 0x86:
      case 0x87:
        return push_sequence(opcode - 0x84);
      case 't':
      case 'l':
      case 0x91:
        return push_sequence(since_mark());
      case '}':
        return push({Kind::mapping});
      case 's':
        return add_entries(2);
      case 'u':
        return add_entries(since_mark());
      // Nothing that we look for lies in a list or a set, or in an object's state.
      case 'a':
      case 'b':
        return pop(1), true;
      case 'e':
      case 0x90:
        return pop(since_mark()), true;
      default:
        return false;
    }
  }

  bool refer(uint8_t opcode) {
    switch (opcode) {
      case 'c': {
        const std::string_view module = line();
        return push_name(module, line());
      }
      case 0x93: {
        const auto parts = pop(2);
        return push_name(parts[0]->text, parts[1]->text);
      }
      case 'R':
      case 0x81:
      case 0x92: {
        const auto parts = pop(opcode == 0x92 ? 3 : 2);
        return push({Kind::call, 0, parts[0]->text, parts[1]->items});
      }
      case 'Q':
        push({Kind::reference, 0, {}, pop()->items});
        pickle_.references_.push_back(stack_.back());
        return true;
      default:
        return false;
    }
  }

  bool keep_books(uint8_t opcode) {
    switch (opcode) {
      case 0x80:
        return take(1), true;
      case 0x95:
        return take(8), true;
      case '(':
        return marks_.push_back(stack_.size()), true;
      case '0':
        return pop(1), true;
      case '1':
        return pop(since_mark()), true;
      case '2':
        return stack_.push_back(top()), true;
      case 'q':
        return remember(number<uint8_t>());
      case 'r':
        return remember(number<uint32_t>());
      case 0x94:
        return remember(memo_.size());
      case 'h':
        return recall(number<uint8_t>());
      case 'j':
        return recall(number<uint32_t>());
      default:
        return false;
    }
  }

  [[noreturn]] static void too_large() {
    throw Error("it has more than the limit of 5,000,000 values");
  }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size()) throw Error("it ends early");
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    T value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  bool push(const Value& value) {
    if (pickle_.values_.size() >= kMostValues) too_large();
    stack_.push_back(&pickle_.values_.emplace_back(value));
    return true;
  }

  bool push_long(std::string_view digits) {
    if (digits.size() > 8) return push({});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&value), digits.size());
    return push({Kind::integer, value});
  }

  bool push_name(std::string_view module, std::string_view name) {
    std::string& text = pickle_.names_.emplace_back(module.substr(0, 64));
    return push({Kind::name, 0, text.append(".").append(name.substr(0, 64))});
  }

  bool push_sequence(size_t count) {
    return push({Kind::sequence, 0, {}, &pickle_.lists_.emplace_back(pop(count))});
  }

  bool add_entries(size_t count) {
    if (count % 2 != 0) throw Error("a key has no value");
    const std::vector<Value*> entries = pop(count);
    Value& target = *top();
    target.kind = Kind::mapping;
    if (target.entries == nullptr) target.entries = &pickle_.lists_.emplace_back();
    target.entries->insert(target.entries->end(), entries.begin(), entries.end());
    return true;
  }

  bool remember(size_t key) {
    memo_[key] = top();
    return true;
  }

  bool recall(size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) throw Error("it refers to a value that is not there");
    stack_.push_back(found->second);
    return true;
  }

  size_t since_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) throw Error("a mark is missing");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  std::vector<Value*> pop(size_t count) {
    if (count > stack_.size()) throw Error("a value is missing");
    std::vector<Value*> values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Value* pop() { return pop(1)[0]; }
  Value* top() { return stack_.emplace_back(pop()); }

  Pickle& pickle_;
  std::string_view& bytes_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<size_t, Value*> memo_;
};

Pickle::Pickle(std::string_view& bytes) { root_ = Machine(*this, bytes).run(); }

}  // namespace lockstep::io
