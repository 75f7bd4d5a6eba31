#include "dataset.h"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>

namespace lockstep::data {
namespace {

void check_stackable(const Dataset& dataset, const std::vector<int64_t>& indices,
                     const std::vector<Sample>& samples) {
  const auto describe = [](const Sample& sample) {
    std::vector<std::string> parts;
    for (const auto& [name, tensor] : sample) {
      parts.push_back(
          fmt::format("{} {} {}", name, c10::toString(tensor.scalar_type()), tensor.sizes()));
    }
    return fmt::format("{}", fmt::join(parts, ", "));
  };
  const std::string first = describe(samples[0]);
  for (size_t row = 1; row < samples.size(); ++row) {
    if (describe(samples[row]) == first) continue;
    throw std::invalid_argument(fmt::format(
        "the samples of a batch must be alike, but {} has {} and {} has {}. Crop or pad them, or "
        "take micro-batches of one sample.",
        dataset.name_of(indices[0]), first, dataset.name_of(indices[row]), describe(samples[row])));
  }
}

// Zero rows still need the shapes of a sample.
Sample any_sample(const Dataset& dataset, const Request& request) {
  for (int64_t index = 0;; ++index) {
    try {
      Random random = request.random(index);
      return dataset.get(index, random);
    } catch (const std::invalid_argument&) {
      if (index + 1 >= dataset.size()) throw;
    }
  }
}

}  // namespace

const at::Tensor& Batch::operator[](const std::string& name) const {
  const auto found = tensors.find(name);
  if (found != tensors.end()) return found->second;
  throw std::invalid_argument(fmt::format("the batch has no tensor \"{}\". It has: {}.", name,
                                          fmt::join(std::views::keys(tensors), ", ")));
}

Dataset::~Dataset() = default;

Sample Dataset::get(int64_t /*index*/, Random& /*random*/) const {
  throw std::logic_error("this Dataset has no `get`. Call `load`, or override one of the two.");
}

Batch Dataset::load(const Request& request) const {
  Batch batch;
  std::vector<Sample> samples;
  for (const int64_t index : request.indices) {
    try {
      Random random = request.random(index);
      samples.push_back(get(index, random));
      batch.indices.push_back(index);
    } catch (const std::invalid_argument& error) {
      batch.unreadable.emplace_back(error.what());
    }
  }
  if (!samples.empty()) check_stackable(*this, batch.indices, samples);
  for (const auto& [name, model] : samples.empty() ? any_sample(*this, request) : samples[0]) {
    std::vector<int64_t> shape = model.sizes().vec();
    shape.insert(shape.begin(), batch.size());
    const at::Tensor rows = at::empty(shape, model.options().pinned_memory(request.pinned));
    for (int64_t row = 0; row < batch.size(); ++row) rows[row].copy_(samples[row].at(name));
    batch.tensors.emplace(name, rows);
  }
  return batch;
}

std::string Dataset::name_of(int64_t index) const { return std::to_string(index); }

uint64_t Dataset::fingerprint() const {
  constexpr int64_t kFilesRead = 64;
  constexpr uint64_t kBytesRead = 1 << 14;
  uint64_t sum = 0;
  for (int64_t index = 0; index < size(); ++index) {
    const std::filesystem::path path = name_of(index);
    sum = io::checksum(path.filename().native(), sum);
    if (index % ((size() / kFilesRead) + 1) != 0 || !path.has_parent_path()) continue;
    try {
      const io::InputFile file(path);
      sum = io::checksum(file.read(0, std::min(file.size(), kBytesRead)), sum + file.size());
    } catch (const std::invalid_argument&) {
      ++sum;  // Loading it will say what is wrong, unless the name is no path at all.
    }
  }
  return sum;
}

}  // namespace lockstep::data
