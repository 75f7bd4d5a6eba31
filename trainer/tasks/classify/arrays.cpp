// The two formats that hold one array of inputs and one of labels.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <lockstep/io/file.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/tasks/classify/datasets.h>

namespace lockstep::trainer::classify {
namespace {

namespace fs = std::filesystem;
using data::Batch;
using data::Request;

constexpr int64_t kLargestIdx = int64_t{1} << 34;
constexpr int64_t kMostClasses = 1'000'000;

uint64_t checksum(const std::vector<int64_t>& numbers, uint64_t seed) {
  return io::checksum({reinterpret_cast<const char*>(numbers.data()), numbers.size() * 8}, seed);
}

struct IdxArray {
  std::vector<int64_t> shape;
  std::string bytes;
};

IdxArray read_idx(const fs::path& path, bool labels) {
  const io::InputFile file(path);
  const auto watched = io::watch(io::Access::read, path);
  // zlib passes a file that is not gzipped through as it is.
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzopen(path.c_str(), "rb"), gzclose);
  // In pieces, so that a header that lies cannot make us allocate what it claims.
  const auto read = [&](int64_t count) {
    std::string bytes;
    while (std::ssize(bytes) < count) {
      const size_t done = bytes.size();
      bytes.resize(std::min<size_t>(count, done + (1 << 24)));
      const auto wanted = static_cast<int>(bytes.size() - done);
      if (!stream || gzread(stream.get(), &bytes[done], wanted) != wanted) {
        file.checksum();  // This throws the right error if the disk is at fault.
        file.refuse("the file is cut short or damaged. Copy or download it again.");
      }
    }
    return bytes;
  };
  const std::string magic = read(4);
  if (magic != std::string{0, 0, 8, labels ? '\1' : '\3'}) {
    file.refuse(labels ? "this is not an idx file of labels."
                       : "this is not an idx file of images, such as train-images-idx3-ubyte.gz.");
  }
  IdxArray array;
  int64_t count = 1;
  for (int dimension = 0; dimension < magic[3]; ++dimension) {
    int64_t& size = array.shape.emplace_back();
    for (const char byte : read(4)) size = (size * 256) + static_cast<uint8_t>(byte);
    if (size == 0) file.refuse("it holds no samples.");
    if (size > kLargestIdx / count) file.refuse("it claims more than the limit of 16 GiB.");
    count *= size;
  }
  array.bytes = read(count);
  // Only reading past the end makes zlib verify its checksum.
  char more = 0;
  int error = Z_OK;
  const int extra = gzread(stream.get(), &more, 1);
  gzerror(stream.get(), &error);
  if (extra != 0 || error != Z_OK) file.refuse("the file is damaged. Copy or download it again.");
  return array;
}

fs::path labels_beside(const fs::path& images) {
  std::string name = images.filename();
  for (const auto& [from, to] : {std::pair{"images", "labels"}, std::pair{"idx3", "idx1"}}) {
    if (const size_t at = name.rfind(from); at != std::string::npos) {
      name.replace(at, std::strlen(from), to);
    }
  }
  const std::string other = name.ends_with(".gz") ? name.substr(0, name.size() - 3) : name + ".gz";
  for (const std::string& candidate : {name, other}) {
    const fs::path path = images.parent_path() / candidate;
    if (name != images.filename() && fs::exists(path)) return path;
  }
  throw std::invalid_argument(fmt::format(
      "{}: its labels file is not beside it. It has the same name, with \"labels\" for \"images\" "
      "and \"idx1\" for \"idx3\".",
      images.string()));
}

class Idx final : public LabelledData {
 public:
  explicit Idx(const fs::path& path) : images_(read_idx(path, false)) {
    const fs::path labels_path = labels_beside(path);
    for (const char label : read_idx(labels_path, true).bytes)
      labels.push_back(static_cast<uint8_t>(label));
    if (size() != images_.shape[0]) {
      throw std::invalid_argument(fmt::format("{} has {} images, but {} has {} labels.",
                                              path.string(), images_.shape[0], labels_path.string(),
                                              size()));
    }
    sample_shape = {1, images_.shape[1], images_.shape[2]};
  }

  Batch load(const Request& request) const override {
    Batch batch = empty_batch(request);
    const int64_t pixels = sample_shape[1] * sample_shape[2];
    auto* target = batch["input"].data_ptr<float>();
    for (const int64_t index : request.indices) {
      const char* const first = &images_.bytes[index * pixels];
      target = std::transform(first, first + pixels, target, [](char pixel) {
        return static_cast<float>(static_cast<uint8_t>(pixel)) / 255;
      });
    }
    return batch;
  }

  uint64_t fingerprint() const override { return checksum_of_labels(io::checksum(images_.bytes)); }
  bool needs_decoding() const override { return false; }

 private:
  IdxArray images_;
};

class Tensors final : public LabelledData {
 public:
  explicit Tensors(const fs::path& path) {
    const io::TensorFile file = io::open_safetensors(path);
    const auto refuse = [&](const std::string& fault) {
      throw std::invalid_argument(path.string() + ": " + fault);
    };
    input_ = file.at("input");
    const io::StoredTensor& stored = file.at("labels");
    if (!at::isFloatingType(input_.dtype) || input_.shape.size() < 2) {
      refuse(fmt::format("\"input\" is {} {}. Store it as floats, one row a sample.",
                         c10::toString(input_.dtype), input_.shape));
    }
    if (!at::isIntegralType(stored.dtype, false) || stored.shape != std::vector{input_.shape[0]}) {
      refuse(fmt::format("\"labels\" is {} {}. Store one int64 for each of the {} inputs.",
                         c10::toString(stored.dtype), stored.shape, input_.shape[0]));
    }
    if (input_.numel() == 0) refuse("it holds no samples.");
    const at::Tensor values = stored.read().to(at::kLong);
    labels.assign(values.data_ptr<int64_t>(), values.data_ptr<int64_t>() + values.numel());
    for (int64_t index = 0; index < size(); ++index) {
      if (labels[index] >= 0 && labels[index] < kMostClasses) continue;
      refuse(fmt::format("label {} is {}. Classes go from 0 to below {}.", index, labels[index],
                         kMostClasses));
    }
    sample_shape.assign(input_.shape.begin() + 1, input_.shape.end());
  }

  Batch load(const Request& request) const override {
    Batch batch = empty_batch(request);
    const int64_t width = c10::multiply_integers(sample_shape);
    auto* target = batch["input"].data_ptr<float>();
    for (const int64_t index : request.indices) {
      const at::Tensor row = input_.read_range(index * width, width).to(at::kFloat);
      target = std::copy_n(row.data_ptr<float>(), width, target);
    }
    return batch;
  }

  // The inputs may be large, so a few hundred rows stand for them.
  uint64_t fingerprint() const override {
    uint64_t sum = checksum_of_labels(checksum(input_.shape, 0));
    const int64_t width = c10::multiply_integers(sample_shape);
    for (int64_t index = 0; index < size(); index += (size() / 512) + 1) {
      const at::Tensor row = input_.read_range(index * width, width);
      sum = io::checksum({static_cast<const char*>(row.data_ptr()), row.nbytes()}, sum);
    }
    return sum;
  }

  bool needs_decoding() const override { return false; }

 private:
  io::StoredTensor input_;
};

}  // namespace

Batch LabelledData::empty_batch(const Request& request) const {
  const int64_t count = std::ssize(request.indices);
  std::vector<int64_t> shape = sample_shape;
  shape.insert(shape.begin(), count);
  const auto options = at::TensorOptions().pinned_memory(request.pinned);
  Batch batch{{{"input", at::empty(shape, options.dtype(at::kFloat))},
               {"labels", at::empty({count}, options.dtype(at::kLong))}},
              request.indices};
  std::ranges::transform(request.indices, batch["labels"].data_ptr<int64_t>(),
                         [&](int64_t index) { return labels[index]; });
  return batch;
}

uint64_t LabelledData::checksum_of_labels(uint64_t seed) const { return checksum(labels, seed); }

// The scale of the values is not known, so they are stretched to fill it.
at::Tensor LabelledData::picture_of(int64_t index) const {
  const size_t dimensions = sample_shape.size();
  if (dimensions < 2 || dimensions > 3 ||
      std::min(sample_shape.back(), sample_shape[dimensions - 2]) < 8)
    return {};
  const at::Tensor input = load({{index}})["input"];
  const at::Tensor bands = dimensions == 2 ? input : input[0];
  const at::Tensor shown = bands.slice(0, 0, bands.size(0) >= 3 ? 3 : 1);
  return (shown - shown.min()) / (shown.max() - shown.min());
}

std::shared_ptr<LabelledData> open_idx(const fs::path& images) {
  return std::make_shared<Idx>(images);
}

std::shared_ptr<LabelledData> open_tensors(const fs::path& path) {
  return std::make_shared<Tensors>(path);
}

}  // namespace lockstep::trainer::classify
