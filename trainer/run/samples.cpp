#include "samples.h"

#include <unordered_set>

#include <lockstep/io/file.h>

namespace lockstep::trainer {
namespace {

struct LoadedSample {
  LoadedSample(const data::Dataset& dataset, int64_t index) {
    for (const auto& [name, tensor] : dataset.load({{index}}).tensors) {
      const at::Tensor flat = tensor.contiguous();
      checksum = io::checksum({static_cast<const char*>(flat.data_ptr()), flat.nbytes()}, checksum);
      bytes += static_cast<int64_t>(flat.nbytes());
    }
  }

  uint64_t checksum = 0;
  int64_t bytes = 0;
};

int64_t count_shared_files(const data::Dataset& train, const data::Dataset& val) {
  Paths files = files_of(train);
  const size_t of_train = files.size();
  std::ranges::move(files_of(val), std::back_inserter(files));
  const std::vector<size_t> first = first_copies(files);
  return std::count_if(first.begin() + of_train, first.end(),
                       [&](size_t place) { return place < of_train; });
}

int64_t count_shared_rows(const data::Dataset& train, const data::Dataset& val) {
  std::unordered_set<uint64_t> trained;
  for (int64_t index = 0; index < train.size(); ++index)
    trained.insert(LoadedSample(train, index).checksum);
  int64_t count = 0;
  for (int64_t index = 0; index < val.size(); ++index)
    count += trained.contains(LoadedSample(val, index).checksum) ? 1 : 0;
  return count;
}

}  // namespace

Paths files_of(const data::Dataset& dataset, int64_t most) {
  const int64_t size = dataset.size();
  const std::filesystem::path first = dataset.name_of(0);
  if (!first.has_parent_path() || (size > 1 && first == dataset.name_of(size - 1)) ||
      io::type_of(first) != std::filesystem::file_type::regular)
    return {};
  Paths files;
  for (int64_t index = 0; index < size; index += ((size - 1) / most) + 1)
    files.emplace_back(dataset.name_of(index));
  return files;
}

int64_t count_shared_samples(const data::Dataset& train, const data::Dataset& val, bool thorough) {
  constexpr int64_t kMostRows = 100'000;
  constexpr int64_t kMostRowBytes = 1 << 28;
  const int64_t samples = train.size() + val.size();
  if (!files_of(train, 1).empty())
    return thorough || samples <= kMostFilesCompared ? count_shared_files(train, val) : 0;
  if (train.needs_decoding() || val.needs_decoding()) return 0;
  try {
    const bool is_small =
        samples <= kMostRows && samples * LoadedSample(train, 0).bytes <= kMostRowBytes;
    return thorough || is_small ? count_shared_rows(train, val) : 0;
  } catch (const std::invalid_argument&) {
    return 0;  // The loader will say what is wrong with that sample.
  }
}

}  // namespace lockstep::trainer
