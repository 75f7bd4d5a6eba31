#include "output_folder.h"

#include <fmt/format.h>

#include <lockstep/core/checkpoints.h>
#include <lockstep/trainer/reports/summary.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

// The output may hold the user's own files too, so only names that the trainer writes are moved.
constexpr std::array kWeights{"model.safetensors", "adapter_model.safetensors", "best", "ema"};
constexpr std::array kRecords{"metrics.jsonl",   "events.out.tfevents.lockstep",
                              "report.html",     "run.json",
                              "trace.json",      "validation",
                              "per_class.csv",   "confusion.csv",
                              "predictions.csv", "predictions",
                              "overlays",        "generations.jsonl",
                              "merged",          "adapter_config.json",
                              "generations.json"};

bool lies_in(const fs::path& inner, const fs::path& outer) {
  std::error_code absent;
  for (fs::path path = fs::weakly_canonical(inner, absent); path.has_relative_path();
       path = path.parent_path()) {
    if (path == fs::weakly_canonical(outer, absent)) return true;
  }
  return false;
}

// A task keeps weights in `step-N/` when later ones of another form take their place.
bool holds_superseded_weights(const fs::path& folder) {
  return std::ranges::any_of(kWeights, [&](const char* name) {
    return io::type_of(folder / name) == fs::file_type::regular &&
           folder.filename() == fmt::format("step-{}", step_of_weights(folder / name));
  });
}

}  // namespace

int64_t newest_checkpoint_in(const fs::path& output) {
  const auto watched = io::watch(io::Access::read, output);
  if (io::type_of(output / "checkpoints") != fs::file_type::directory) return 0;
  const std::vector<int64_t> steps = lockstep::detail::checkpoint_steps(output / "checkpoints");
  return steps.empty() ? 0 : steps.front();
}

int64_t step_of_weights(const fs::path& path) {
  try {
    return std::strtoll(io::open_safetensors(path).metadata["step"].c_str(), nullptr, 10);
  } catch (const std::invalid_argument&) {
    return 0;
  }
}

void check_output_spares_weights(const RunContext& run) {
  const fs::path& weights = run.weights_path();
  const fs::path& output = run.settings.output;
  // A resumed run that writes only adapters may share a folder with its base model.
  if (weights.empty() ||
      (run.resumes() && std::ranges::count(run.task->outputs, "model.safetensors") == 0))
    return;
  std::vector<std::string> written = run.task->outputs;
  written.insert(written.end(), kWeights.begin(), kWeights.end());
  const auto replaces = [&](const std::string& name) { return lies_in(weights, output / name); };
  std::error_code absent;
  if (std::ranges::none_of(written, replaces) && !fs::equivalent(weights, output, absent)) return;
  run.config().refuse("output",
                      fmt::format("training in {} would replace the starting weights, {}. Choose "
                                  "another output.",
                                  output.string(), weights.string()));
}

fs::path move_aside(const fs::path& output, const std::set<std::string>& names) {
  const auto watched = io::watch(io::Access::write, output);
  int number = 1;
  while (io::is_there(output / fmt::format("earlier-{}", number))) ++number;
  const fs::path folder = output / fmt::format("earlier-{}", number);
  fs::create_directory(folder);
  for (const std::string& name : names) {
    if (io::is_there(output / name)) fs::rename(output / name, folder / name);
  }
  return folder;
}

std::optional<fs::path> move_earlier_results_aside(const RunContext& run) {
  const fs::path& output = run.settings.output;
  const Summary earlier = Summary::read(output);
  const auto is_there = [&](const std::string& name) { return io::is_there(output / name); };
  std::set<std::string> names(kWeights.begin(), kWeights.end());
  names.insert(run.task->outputs.begin(), run.task->outputs.end());
  names.insert(earlier.outputs.begin(), earlier.outputs.end());
  // This same job was killed before its first checkpoint, and will write the same lines again.
  if (earlier.settings == run.config().all() && std::ranges::none_of(names, is_there)) return {};
  names.insert(kRecords.begin(), kRecords.end());
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(output, absent)) {
    if (entry.filename().string().starts_with("step-") && holds_superseded_weights(entry))
      names.insert(entry.filename());
  }
  for (const fs::path& data : {run.train_path(), run.val_path(), run.weights_path()}) {
    std::erase_if(names, [&](const std::string& name) {
      return !data.empty() && lies_in(data, output / name);
    });
  }
  if (std::ranges::none_of(names, is_there)) return {};
  return move_aside(output, names);
}

}  // namespace lockstep::trainer
