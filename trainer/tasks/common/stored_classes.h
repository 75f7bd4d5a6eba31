#pragma once

#include <lockstep/io/json.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

/// The names of the classes that weights were made for, if their metadata says. Training can do
/// without them, but scores and predictions would go by the wrong names.
inline std::vector<std::string> stored_classes(const Context& context,
                                               const io::Metadata& metadata) {
  if (!metadata.contains("classes")) return {};
  try {
    return io::parse_json(metadata.at("classes"));
  } catch (const io::Json::exception&) {
    if (context.trains()) return {};
    context.config().refuse(
        "model.weights",
        "their metadata \"classes\" is not a JSON list of names. Mend it, or remove it.");
  }
}

}  // namespace lockstep::trainer
