#pragma once

#include <filesystem>
#include <memory>

#include <lockstep/data/dataset.h>
#include <lockstep/data/image_options.h>

namespace lockstep::trainer::classify {

/// Samples of one shape, each with a class. A batch has "input" and "labels".
class LabelledData : public data::Dataset {
 public:
  int64_t size() const final { return std::ssize(labels); }
  /// What the data calls a sample's class, if it says.
  virtual std::string label_of(int64_t index) const { return std::to_string(labels[index]); }
  /// A sample to look at, as [1 or 3, height, width]. It is undefined unless that is an image.
  virtual at::Tensor picture_of(int64_t index) const;

  std::vector<int64_t> sample_shape;
  /// -1 where the class is not known.
  std::vector<int64_t> labels;

 protected:
  /// A batch with its labels, and room for its inputs.
  data::Batch empty_batch(const data::Request& request) const;
  uint64_t checksum_of_labels(uint64_t seed) const;
};

/// An MNIST-style images file, gzipped or not, with its labels file beside it. Pixels go from 0
/// to 1.
std::shared_ptr<LabelledData> open_idx(const std::filesystem::path& images);

/// A safetensors file with `input` and `labels`. Rows are read when they are needed.
std::shared_ptr<LabelledData> open_tensors(const std::filesystem::path& path);

struct ImageFile {
  /// From the root.
  std::string path;
  /// The name of its class, or empty.
  std::string label;
};

struct ImageFiles {
  /// The folder, table or image that the config names.
  std::filesystem::path source;
  std::filesystem::path root;
  std::vector<ImageFile> files = {};
  /// All labels, in the order that classes take.
  std::vector<std::string> classes = {};
};

/// Numbers each label by its place in `classes`, and throws for one that is not there. Without
/// `classes`, every label is -1.
std::shared_ptr<LabelledData> open_images(ImageFiles images,
                                          const std::vector<std::string>* classes,
                                          data::ImageOptions options);

}  // namespace lockstep::trainer::classify
