#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// Messages between the ranks of one job, which run one program and so share a byte order.
namespace lockstep::wire {

/// Whether a value travels as its bytes: a number, an enum, or a struct of these.
template <class T>
constexpr bool kIsPlain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                          !requires(T value) { value.size(); };

template <class T>
void put(std::string& message, const T& value) {
  if constexpr (kIsPlain<T>) {
    message.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else {
    put(message, static_cast<uint32_t>(value.size()));
    if constexpr (std::is_same_v<typename T::value_type, char>) {
      message.append(value);
    } else {
      for (const auto& element : value) put(message, element);
    }
  }
}

inline std::string_view take_bytes(std::string_view& message, size_t size) {
  if (size > message.size()) throw std::runtime_error("a control message was cut short");
  const std::string_view bytes = message.substr(0, size);
  message.remove_prefix(size);
  return bytes;
}

template <class T>
void take(std::string_view& message, T& value) {
  if constexpr (kIsPlain<T>) {
    take_bytes(message, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  } else {
    uint32_t size = 0;
    take(message, size);
    if constexpr (std::is_same_v<typename T::value_type, char>) {
      value = take_bytes(message, size);
    } else {
      value.clear();
      while (size-- > 0) take(message, value.emplace_back());
    }
  }
}

/// Packs plain values, strings, and vectors of these.
template <class... Fields>
std::string pack(const Fields&... fields) {
  std::string message;
  message.reserve(192);
  (put(message, fields), ...);
  return message;
}

/// Reads the leading fields of a message. A string_view field points into it.
template <class... Fields>
void unpack(std::string_view message, Fields&... fields) {
  (take(message, fields), ...);
}

/// The same, into new values.
template <class... Fields>
std::tuple<Fields...> read(std::string_view message) {
  std::tuple<Fields...> fields;
  std::apply([&](Fields&... each) { unpack(message, each...); }, fields);
  return fields;
}

}  // namespace lockstep::wire
