#include "datasets.h"

#include <fmt/format.h>

namespace lockstep::trainer::segment {
namespace {

// Batches wait in a queue, so each keeps only so much. Its other scenes are only checked when it is
// loaded, and are read again in their turn.
constexpr int64_t kMostQueuedBytes = 1 << 27;

template <class Load>
void load_each(const data::Request& request, data::Batch& batch, const Load& load) {
  for (const int64_t index : request.indices) {
    try {
      load(index);
      batch.indices.push_back(index);
    } catch (const std::invalid_argument& error) {
      batch.unreadable.emplace_back(error.what());
    }
  }
}

}  // namespace

data::Batch Crops::load(const data::Request& request) const {
  const int64_t rows = std::ssize(request.indices);
  const auto [height, width] = preparation.size;
  const auto options = at::TensorOptions().pinned_memory(request.pinned);
  const at::Tensor pixels =
      at::empty({rows, height, width, scenes->channels()}, options.dtype(at::kFloat));
  const at::Tensor labels = at::empty({rows, height, width}, options.dtype(at::kShort));
  const at::Tensor counts = at::empty({rows, classes_ + 1}, at::kLong);
  data::Batch batch{.on_host = {"pixels"}};
  load_each(request, batch, [&](int64_t index) {
    const int64_t row = batch.size();
    data::Random random = request.random(index);
    augmentation_.apply(scenes->open(index), preparation, scenes->dates(), classes_, random,
                        pixels[row], labels[row]);
    std::ranges::copy(count_pixels(labels[row], classes_), counts[row].data_ptr<int64_t>());
  });
  batch.tensors = {{"input", pixels.permute({0, 3, 1, 2})}, {"labels", labels}, {"pixels", counts}};
  for (auto& [name, tensor] : batch.tensors) tensor = tensor.narrow(0, 0, batch.size());
  return batch;
}

PreparedScene WholeScenes::prepare(int64_t index) const {
  Scene scene = scenes->open(index);
  const Size size = preparation.resized(scene.size);
  const auto input = [pixels = scene.pixels, size,
                      normalize = preparation.normalizer(preparation.range_of(scene))](
                         const data::Region& window) {
    const at::Tensor result = pixels(size, window);
    normalize(result);
    return result;
  };
  return {scene.size, size, input, scene.labels, [scene] { return scene; }};
}

data::Batch WholeScenes::load(const data::Request& request) const {
  data::Batch batch;
  int64_t room = kMostQueuedBytes;
  const auto keep = [&](const char* part, int64_t index, const at::Tensor& tensor) {
    const std::string name = fmt::format("{}/{}", part, index);
    batch.tensors.emplace(name, tensor);
    batch.on_host.insert(name);
  };
  load_each(request, batch, [&](int64_t index) {
    const PreparedScene scene = prepare(index);
    const int64_t bytes = (4 * scenes->channels() * scene.size.pixels()) +
                          (scene.labels.defined() ? 2 * scene.own.pixels() : 0);
    if (bytes > room) return;
    room -= bytes;
    keep("size", index, at::tensor({scene.own.height, scene.own.width}));
    keep("input", index, scene.input(scene.size.whole()));
    if (scene.labels.defined()) keep("labels", index, scene.labels);
  });
  return batch;
}

PreparedScene WholeScenes::prepared(const data::Batch& batch, int64_t index) const {
  const auto kept = [&](const char* part) {
    const auto found = batch.tensors.find(fmt::format("{}/{}", part, index));
    return found == batch.tensors.end() ? at::Tensor() : found->second;
  };
  const at::Tensor whole = kept("input");
  if (!whole.defined()) return prepare(index);
  const auto input = [whole](const data::Region& window) {
    return whole.narrow(1, window.top, window.height).narrow(2, window.left, window.width);
  };
  const int64_t* const own = kept("size").data_ptr<int64_t>();
  return {{own[0], own[1]}, size_of(whole), input, kept("labels"), [this, index] {
            return scenes->open(index);
          }};
}

}  // namespace lockstep::trainer::segment
