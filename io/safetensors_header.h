#pragma once

#include <functional>

#include <lockstep/io/json.h>

namespace lockstep::io {

struct HeaderVisitor {
  std::function<void(const std::string& name, const Json& entry)> tensor;
  std::function<void(const std::string& key, std::string value)> metadata;
};

/// Parses the JSON header of a safetensors file one small piece at a time, since as a whole it
/// could take twenty times its size. Throws Json::exception.
void visit_safetensors_header(std::string_view text, const HeaderVisitor& visitor);

}  // namespace lockstep::io
