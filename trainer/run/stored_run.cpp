#include "stored_run.h"

#include <fmt/format.h>

#include <lockstep/core/checkpoints.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/io/tensor_file.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

// The checksum of a whole checkpoint is verified only when it is loaded, so "origin" has its own.
std::string origin_checksum(const io::Json& origin) {
  return fmt::format("{:x}", io::checksum(io::to_text(origin)));
}

StoredRun stored_run_in(const io::TensorFile& file) {
  const auto field = [&](const std::string& name) {
    const at::Tensor bytes = file.at("run/" + name).read();
    return io::parse_json({static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()});
  };
  if (file.tensors.contains("run/origin")) {
    const auto [origin, checksum] = field("origin").get<std::pair<io::Json, std::string>>();
    if (checksum != origin_checksum(origin)) throw std::invalid_argument("it is damaged.");
    return {origin.at("settings").get<KeyTexts>(), origin.at("held_out").get<std::string>(), {}};
  }
  if (file.tensors.contains("run/settings"))
    return {field("settings").get<KeyTexts>(), {}, field("contents").get<KeyTexts>()};
  // lockstep 0.1 kept the number of samples in place of their path.
  StoredRun run{field("config").get<KeyTexts>(), {}, {}};
  run.data_facts.insert(run.settings.extract("data.train"));
  return run;
}

}  // namespace

std::optional<StoredRun> StoredRun::read(const fs::path& output) {
  const auto watched = io::watch(io::Access::read, output);
  if (io::type_of(output / "checkpoints") != fs::file_type::directory) return {};
  for (const int64_t step : lockstep::detail::checkpoint_steps(output / "checkpoints")) {
    const fs::path folder = output / "checkpoints" / lockstep::detail::checkpoint_name(step);
    try {
      return stored_run_in(io::open_safetensors(folder / "rank-0.safetensors"));
    } catch (const std::invalid_argument&) {
      continue;  // Resuming will say that it is damaged.
    } catch (const io::Json::exception&) {
      continue;
    }
  }
  return {};
}

std::string StoredRun::origin(const KeyTexts& settings, const std::string& held_out) {
  const io::Json origin{{"settings", settings}, {"held_out", held_out}};
  return io::to_text(io::Json::array({origin, origin_checksum(origin)}));
}

StoredWeights StoredWeights::read(fs::path path) {
  for (const char* name : {"model.safetensors", "adapter_model.safetensors"}) {
    if (io::type_of(path) == fs::file_type::directory && io::is_there(path / name)) path /= name;
  }
  StoredWeights weights{path, {}};
  try {
    weights.metadata = io::open_safetensors(path).metadata;
  } catch (const std::invalid_argument&) {
    return weights;  // Weights of other formats describe nothing, and the task refuses bad ones.
  }
  // Weights from lockstep 0.1 name only their model.
  if (weights.are_from_trainer() && weights.metadata.contains("model"))
    weights.metadata.emplace("model.name", weights.metadata["model"]);
  return weights;
}

}  // namespace lockstep::trainer
