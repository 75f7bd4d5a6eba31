#include <fmt/format.h>

#include <lockstep/data/images.h>
#include <lockstep/trainer/tasks/classify/datasets.h>

namespace lockstep::trainer::classify {
namespace {

class Images final : public LabelledData {
 public:
  Images(ImageFiles images, const std::vector<std::string>* classes, data::ImageOptions options)
      : images_(std::move(images)), options_(std::move(options)) {
    sample_shape = {options_.pixels.channels, options_.height, options_.width};
    labels.assign(images_.files.size(), -1);
    if (classes != nullptr) number_labels(*classes);
  }

  data::Batch load(const data::Request& request) const override {
    data::Batch batch = empty_batch(request);
    // The pixels lie channels-last, as they are decoded and as the models want them.
    const at::Tensor pixels = batch["input"].view(
        {batch.size(), options_.height, options_.width, options_.pixels.channels});
    batch.indices.clear();
    for (const int64_t index : request.indices) {
      try {
        data::Random random = request.random(index);
        data::load_image(name_of(index), options_, random, pixels[batch.size()]);
        batch["labels"].data_ptr<int64_t>()[batch.size()] = labels[index];
        batch.indices.push_back(index);
      } catch (const std::invalid_argument& error) {
        batch.unreadable.emplace_back(error.what());
      }
    }
    batch.tensors["input"] = pixels.permute({0, 3, 1, 2}).narrow(0, 0, batch.size());
    batch.tensors["labels"] = batch["labels"].narrow(0, 0, batch.size());
    return batch;
  }

  uint64_t fingerprint() const override { return checksum_of_labels(Dataset::fingerprint()); }
  std::string name_of(int64_t index) const override {
    return images_.root / images_.files[index].path;
  }
  std::string label_of(int64_t index) const override { return images_.files[index].label; }

  at::Tensor picture_of(int64_t index) const override {
    const at::Tensor input = load({{index}})["input"];
    if (input.size(0) == 0) return {};
    const auto by_channel = [](const std::vector<float>& values) {
      return at::tensor(values).view({-1, 1, 1});
    };
    const at::Tensor bands = (input[0] * by_channel(options_.std)) + by_channel(options_.mean);
    return bands.slice(0, 0, bands.size(0) >= 3 ? 3 : 1);
  }

 private:
  void number_labels(const std::vector<std::string>& classes) {
    std::map<std::string_view, int64_t> numbers;
    for (int64_t number = 0; number < std::ssize(classes); ++number)
      numbers.emplace(classes[number], number);
    for (int64_t index = 0; index < size(); ++index) {
      const std::string& label = images_.files[index].label;
      if (label.empty()) {
        throw std::invalid_argument(fmt::format(
            "{}: this image is in no class. Put each image in a folder named for its class.",
            name_of(index)));
      }
      const auto found = numbers.find(label);
      if (found == numbers.end()) {
        throw std::invalid_argument(fmt::format(
            "{}: the class \"{}\" is not among the {} training classes. Rename or remove it.",
            images_.source.string(), label, classes.size()));
      }
      labels[index] = found->second;
    }
  }

  ImageFiles images_;
  data::ImageOptions options_;
};

}  // namespace

std::shared_ptr<LabelledData> open_images(ImageFiles images,
                                          const std::vector<std::string>* classes,
                                          data::ImageOptions options) {
  return std::make_shared<Images>(std::move(images), classes, std::move(options));
}

}  // namespace lockstep::trainer::classify
