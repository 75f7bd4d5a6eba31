#include "image_folder.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::data {
namespace {

constexpr uint64_t kLargestFile = uint64_t{1} << 30;

class Images final : public Classified {
 public:
  Images(Listing listing, const std::vector<std::string>* classes, ImageOptions options)
      : listing_(std::move(listing)), options_(options) {
    sample_shape = {3, options.size, options.size};
    labels.assign(listing_.files.size(), -1);
    if (classes != nullptr) label(*classes);
  }

  Batch load(const Request& request) const override {
    Batch batch = empty_batch(request);
    // The pixels lie channels-last, as they are decoded and as the models want them.
    const int64_t side = options_.size;
    batch.input = batch.input.view({batch.count, side, side, 3}).permute({0, 3, 1, 2});
    batch.indices.clear();
    for (const int64_t index : request.indices) {
      const int64_t row = std::ssize(batch.indices);
      Random random(mix_seeds(
          {request.seed, static_cast<uint64_t>(request.epoch), static_cast<uint64_t>(index)}));
      try {
        const io::InputFile file(name_of(index));
        try {
          load_image(file.read_all(kLargestFile), options_, random,
                     batch.input.data_ptr<float>() + (row * 3 * side * side));
        } catch (const BadImage& fault) {
          file.refuse(fault.what());
        }
        batch.labels.data_ptr<int64_t>()[row] = labels[index];
        batch.indices.push_back(index);
      } catch (const std::invalid_argument& error) {
        batch.unreadable.emplace_back(error.what());
      }
    }
    batch.count = std::ssize(batch.indices);
    batch.input = batch.input.narrow(0, 0, batch.count);
    batch.labels = batch.labels.narrow(0, 0, batch.count);
    return batch;
  }

  uint64_t fingerprint() const override {
    uint64_t sum = 0;
    for (const Listing::File& file : listing_.files) sum = io::checksum(file.path, sum);
    return sum;
  }

  std::string name_of(int64_t index) const override {
    return listing_.root / listing_.files[index].path;
  }

 private:
  void label(const std::vector<std::string>& classes) {
    std::map<std::string_view, int64_t> numbers;
    for (const std::string& name : classes) numbers.emplace(name, std::ssize(numbers));
    for (int64_t index = 0; index < size(); ++index) {
      const int folder = listing_.files[index].folder;
      if (folder < 0) {
        throw std::invalid_argument(fmt::format(
            "{}: this image is in no class. Put each image in a folder named for its class.",
            name_of(index)));
      }
      const auto found = numbers.find(listing_.folders[folder]);
      if (found == numbers.end()) {
        throw std::invalid_argument(
            fmt::format("{}: the class \"{}\" is not among the {} training classes. Rename or "
                        "remove its folder.",
                        listing_.root.string(), listing_.folders[folder], classes.size()));
      }
      labels[index] = found->second;
    }
  }

  Listing listing_;
  ImageOptions options_;
};

}  // namespace

std::unique_ptr<Classified> open_images(Listing listing, const std::vector<std::string>* classes,
                                        ImageOptions options) {
  return std::make_unique<Images>(std::move(listing), classes, options);
}

Listing split_off(Listing& listing, double fraction, uint64_t seed) {
  std::map<int, std::vector<uint64_t>> lots;
  for (const auto& file : listing.files) lots[file.folder].push_back(io::checksum(file.path, seed));
  std::map<int, uint64_t> thresholds;
  for (auto& [folder, drawn] : lots) {
    // Training keeps at least one image of each class.
    const int64_t wanted = std::llround(fraction * static_cast<double>(drawn.size()));
    const auto nth = drawn.begin() + std::min<int64_t>(wanted, std::ssize(drawn) - 1);
    std::ranges::nth_element(drawn, nth);
    thresholds[folder] = *nth;
  }
  Listing part{.root = listing.root, .folders = listing.folders};
  for (auto& file : std::exchange(listing.files, {})) {
    const bool leaves = io::checksum(file.path, seed) < thresholds[file.folder];
    (leaves ? part : listing).files.push_back(std::move(file));
  }
  return part;
}

}  // namespace lockstep::data
