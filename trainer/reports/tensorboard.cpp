// An event file is a run of checksummed protocol buffers. The few fields that scalars need are
// less to write by hand than a dependency on protobuf would cost.
#include "tensorboard.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

namespace lockstep::trainer {
namespace {

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string key(unsigned number, unsigned wire_type) { return varint((number << 3) | wire_type); }
std::string field(unsigned number, int64_t value) { return key(number, 0) + varint(value); }
std::string field(unsigned number, double value) { return key(number, 1) + bytes_of(value); }
std::string field(unsigned number, float value) { return key(number, 5) + bytes_of(value); }
std::string field(unsigned number, const std::string& value) {
  return key(number, 2) + varint(value.size()) + value;
}

// CRC-32C, with the mask that TensorFlow puts on it.
std::string checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  crc = ~crc;
  return bytes_of<uint32_t>(((crc >> 15) | (crc << 17)) + 0xa282ead8U);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string framed(std::string_view body) {
  const std::string length = bytes_of<uint64_t>(body.size());
  return length + checksum(length) + std::string(body) + checksum(body);
}

std::string section_of(const Record& record) {
  return is_from_eval(record) ? "eval/" : record.split + "/";
}

std::string event_of(const Record& record, double time) {
  std::string summary;
  for (const auto& [name, value] : record.values)
    summary += field(1, field(1, section_of(record) + name) + field(2, static_cast<float>(value)));
  return framed(field(1, time) + field(2, record.step) + field(5, summary));
}

// An event that we wrote. It starts with its time, and then its step unless it is the header.
struct Stored {
  double time = 0;
  int64_t step = 0;
  std::string_view body;
};

// Takes the first event off `rest`, if it is whole.
std::optional<Stored> take_event(std::string_view& rest) {
  constexpr size_t kBefore = 12;
  constexpr size_t kFrame = 16;
  constexpr size_t kStepKey = 1 + sizeof(double);
  uint64_t length = 0;
  if (rest.size() < kFrame) return {};
  std::memcpy(&length, rest.data(), sizeof length);
  Stored event{.body = rest.substr(kBefore, length)};
  if (length <= kStepKey || length > rest.size() || !rest.starts_with(framed(event.body)))
    return {};
  rest.remove_prefix(kFrame + length);
  std::memcpy(&event.time, &event.body[1], sizeof event.time);
  if (event.body.substr(kStepKey, 1) != key(2, 0)) return event;
  int shift = 0;
  for (const char byte : event.body.substr(kStepKey + 1, 9)) {
    event.step |= int64_t{byte & 0x7f} << std::exchange(shift, shift + 7);
    if ((byte & 0x80) == 0) break;
  }
  return event;
}

}  // namespace

std::string tensorboard_event(const Record& record) { return event_of(record, now()); }

Amendment rewind_tensorboard(std::string_view file, int64_t step,
                             const std::vector<Record>& records) {
  std::vector<Stored> events;
  std::string_view rest = file;
  while (const auto event = take_event(rest)) events.push_back(*event);
  Amendment amendment{.intact = file.size() - rest.size()};
  if (events.empty()) {
    step = 0;
    amendment.bytes = framed(field(1, now()) + field(3, std::string("brain.Event:2")));
  } else {
    if (!rest.empty()) step = std::min(step, events.back().step);
    // This is SessionLog.START. It comes twice, since some readers take the first for no restart.
    const std::string restart =
        framed(field(1, now()) + field(2, step) + field(7, field(1, int64_t{1})));
    amendment.bytes = restart + restart;
  }
  std::erase_if(events, [&](const Stored& event) { return event.step < step; });
  for (const Record& record : records) {
    if (record.step < step) continue;
    const auto earlier = std::find_if(events.rbegin(), events.rend(), [&](const Stored& event) {
      return event.step == record.step && event.body.find(section_of(record)) != std::string::npos;
    });
    amendment.bytes += event_of(record, earlier == events.rend() ? now() : earlier->time);
  }
  return amendment;
}

}  // namespace lockstep::trainer
