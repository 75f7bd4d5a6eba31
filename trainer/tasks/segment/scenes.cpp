#include "scenes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer::segment {
namespace {

constexpr int64_t kSamplesInChecksum = 64;

class FileScenes final : public Scenes {
 public:
  FileScenes(std::vector<Pair> pairs, const data::PixelOptions& pixels, const MaskValues& values,
             std::optional<std::string> orientation)
      : pairs_(std::move(pairs)),
        pixels_(pixels),
        values_(values),
        orientation_(std::move(orientation)) {}

  int64_t size() const override { return std::ssize(pairs_); }
  int64_t channels() const override { return pixels_.channels * dates(); }
  int64_t dates() const override { return std::ssize(pairs_[0].images); }
  std::string name_of(int64_t index) const override { return pairs_[index].name; }
  std::string path_of(int64_t index) const override { return pairs_[index].images[0]; }
  std::string mask_path_of(int64_t index) const override { return pairs_[index].mask; }

  Scene open(int64_t index) const override {
    const Pair& pair = whole_pair(index);
    std::vector<data::DecodedImage> images;
    for (const std::filesystem::path& path : pair.images) images.emplace_back(path, pixels_);
    Scene scene{{images[0].height(), images[0].width()}};
    for (size_t date = 1; date < images.size(); ++date)
      check_size(pair, scene.size, pair.images[date],
                 {images[date].height(), images[date].width()});
    if (!pair.mask.empty()) {
      scene.labels = labels_over(pair, images[0].orientation());
      check_size(pair, scene.size, pair.mask, size_of(scene.labels));
    }
    scene.pixels = [images = std::move(images)](Size scaled, const data::Region& window) {
      std::vector<at::Tensor> dates;
      for (const data::DecodedImage& image : images)
        dates.push_back(image.resize(scaled.height, scaled.width, window).permute({1, 2, 0}));
      return (dates.size() == 1 ? dates[0] : at::cat(dates, 2)).permute({2, 0, 1});
    };
    return scene;
  }

  data::StoredPixels mask(int64_t index) const override { return read_mask(whole_pair(index), 1); }

  uint64_t checksum() const override {
    constexpr uint64_t kBytesRead = 1 << 14;
    uint64_t sum = 0;
    for (int64_t index = 0; index < size(); ++index) {
      const Pair& pair = pairs_[index];
      sum = io::checksum(pair.name, sum);
      if (index % ((size() / kSamplesInChecksum) + 1) != 0) continue;
      for (const std::filesystem::path& path : {pair.images[0], pair.mask}) {
        try {
          const io::InputFile file(path);
          sum = io::checksum(file.read(0, std::min(file.size(), kBytesRead)), sum + file.size());
        } catch (const std::invalid_argument&) {
          ++sum;  // Loading it will say what is wrong.
        }
      }
    }
    return sum;
  }

 private:
  const Pair& whole_pair(int64_t index) const {
    if (!pairs_[index].fault.empty()) throw std::invalid_argument(pairs_[index].fault);
    return pairs_[index];
  }

  data::StoredPixels read_mask(const Pair& pair, int orientation) const {
    return values_.checked(data::read_stored_pixels(pair.mask, orientation), pair.mask);
  }

  // Some tools draw on the image as it is shown, and others on its pixels as they are stored.
  at::Tensor labels_over(const Pair& pair, int of_image) const {
    const data::StoredPixels stored = read_mask(pair, orientation_ == "stored" ? of_image : 1);
    if (of_image != 1 && stored.orientation == 1 && !orientation_) {
      throw std::invalid_argument(fmt::format(
          "{}: its image {} is turned by an EXIF tag, and it has no such tag. Set "
          "data.mask_orientation to upright if masks were drawn on the images as a viewer shows "
          "them, or to stored if they must be turned alike.",
          pair.mask.string(), pair.images[0].string()));
    }
    return values_.labels(stored, pair.mask);
  }

  static void check_size(const Pair& pair, Size wanted, const std::filesystem::path& path,
                         Size size) {
    if (size == wanted) return;
    const bool is_turned = size == Size{wanted.width, wanted.height};
    throw std::invalid_argument(
        fmt::format("{}: it is {} by {} pixels, but its image {} is {} by {}.{}", path.string(),
                    size.width, size.height, pair.images[0].string(), wanted.width, wanted.height,
                    is_turned ? " Turn this file, or check data.mask_orientation." : ""));
  }

  std::vector<Pair> pairs_;
  data::PixelOptions pixels_;
  const MaskValues& values_;
  std::optional<std::string> orientation_;
};

class TensorScenes final : public Scenes {
 public:
  TensorScenes(const std::filesystem::path& path, bool needs_labels, const MaskValues& values)
      : file_(io::open_safetensors(path)), input_(file_.at("input")), values_(values) {
    if (input_.shape.size() == 3) input_.shape.insert(input_.shape.begin() + 1, 1);
    if (!at::isFloatingType(input_.dtype) || input_.shape.size() != 4 || input_.numel() == 0) {
      throw std::invalid_argument(
          fmt::format("{}: \"input\" is {} {}. Store floats of [samples, channels, H, W].",
                      path.string(), c10::toString(input_.dtype), file_.at("input").shape));
    }
    if (!needs_labels) return;
    labels_ = file_.at("labels");
    std::vector<int64_t>& shape = labels_->shape;
    if (shape.size() == 4 && shape[1] == 1) shape.erase(shape.begin() + 1);
    const std::vector wanted{input_.shape[0], input_.shape[2], input_.shape[3]};
    if (shape != wanted) {
      throw std::invalid_argument(
          fmt::format("{}: \"labels\" is {}. Store a class for each pixel, as {}.", path.string(),
                      shape, wanted));
    }
  }

  int64_t size() const override { return input_.shape[0]; }
  int64_t channels() const override { return input_.shape[1]; }
  std::string path_of(int64_t index) const override {
    return fmt::format("{}, sample {}", file_.path.string(), index);
  }

  Scene open(int64_t index) const override {
    const at::Tensor image = row(input_, index).to(at::kFloat);
    const auto pixels = [image](Size scaled, const data::Region& window) {
      const at::Tensor resized =
          scaled == size_of(image)
              ? image
              : at::_upsample_bilinear2d_aa(image.unsqueeze(0), {scaled.height, scaled.width},
                                            false)[0];
      return resized.narrow(1, window.top, window.height)
          .narrow(2, window.left, window.width)
          .permute({1, 2, 0})
          .clone(at::MemoryFormat::Contiguous)
          .permute({2, 0, 1});
    };
    return {size_of(image), pixels,
            labels_ ? values_.labels(mask(index), path_of(index)) : at::Tensor()};
  }

  data::StoredPixels mask(int64_t index) const override {
    return {row(*labels_, index).unsqueeze(2)};
  }

  uint64_t checksum() const override {
    uint64_t sum = size();
    for (int64_t index = 0; index < size(); index += (size() / kSamplesInChecksum) + 1) {
      for (const at::Tensor& part : {row(input_, index), row(labels_.value_or(input_), index)})
        sum = io::checksum({static_cast<const char*>(part.data_ptr()), part.nbytes()}, sum);
    }
    return sum;
  }

 private:
  static at::Tensor row(const io::StoredTensor& stored, int64_t index) {
    const int64_t elements = stored.numel() / stored.shape[0];
    return stored.read_range(index * elements, elements)
        .view(at::IntArrayRef(stored.shape).slice(1));
  }

  io::TensorFile file_;
  io::StoredTensor input_;
  std::optional<io::StoredTensor> labels_;
  const MaskValues& values_;
};

}  // namespace

std::shared_ptr<Scenes> scenes_of_files(std::vector<Pair> pairs, const data::PixelOptions& pixels,
                                        const MaskValues& values,
                                        std::optional<std::string> orientation) {
  return std::make_shared<FileScenes>(std::move(pairs), pixels, values, std::move(orientation));
}

std::shared_ptr<Scenes> scenes_of_tensors(const std::filesystem::path& path, bool needs_labels,
                                          const MaskValues& values) {
  return std::make_shared<TensorScenes>(path, needs_labels, values);
}

}  // namespace lockstep::trainer::segment
