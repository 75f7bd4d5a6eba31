// An event file is a run of checksummed protocol buffers. The five fields that scalars need are
// less to write by hand than a dependency on protobuf would cost.
#include "tensorboard.h"

#include <chrono>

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
std::string checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  crc = ~crc;
  return bytes_of<uint32_t>(((crc >> 15) | (crc << 17)) + 0xa282ead8U);
}

std::string event(const std::string& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string body = field(1, now.count()) + fields;
  const std::string length = bytes_of<uint64_t>(body.size());
  return length + checksum(length) + body + checksum(body);
}

}  // namespace

std::string tensorboard_header() { return event(field(3, std::string("brain.Event:2"))); }

std::string tensorboard_event(const Record& record) {
  const std::string section = is_from_eval(record) ? "eval/" : record.split + "/";
  std::string summary;
  for (const auto& [name, value] : record.values) {
    summary += field(1, field(1, section + name) + field(2, static_cast<float>(value)));
  }
  return event(field(2, record.step) + field(5, summary));
}

}  // namespace lockstep::trainer
