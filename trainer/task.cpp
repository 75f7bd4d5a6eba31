#include "task.h"

#include <lockstep/core/weights.h>

namespace lockstep::trainer {

Task::~Task() = default;

nn::Weights Task::weights(Context& context) {
  const std::optional<io::TensorFile> file = context.open_weights();
  return file ? match_weights(*model, *file).weights : nullptr;
}

void Task::predict(const data::Batch& /*batch*/, const std::filesystem::path& /*folder*/) {
  throw std::invalid_argument("this task makes no predictions. Use eval.");
}

std::string Task::finish_predictions(const ProcessGroup& /*group*/,
                                     const std::filesystem::path& folder) {
  return "The predictions are in " + folder.string() + ".";
}

void Task::save(const ProcessGroup& group, const std::filesystem::path& folder,
                const io::Metadata& metadata) {
  save_weights(group, *model, folder / "model.safetensors", metadata);
}

}  // namespace lockstep::trainer
