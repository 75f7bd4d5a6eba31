#pragma once

#include <lockstep/trainer/context.h>

namespace lockstep::trainer::segment {

/// The files of one sample.
struct Pair {
  /// What the `*` of the patterns stands for.
  std::string name;
  /// One for each date.
  std::vector<std::filesystem::path> images;
  /// Empty if no masks were asked for.
  std::filesystem::path mask;
  /// What is missing, if anything is.
  std::string fault;
};

/// The config's keys for where images and masks lie.
class PairKeys {
 public:
  void declare(Keys& keys);

  /// Weights keep the patterns of several dates, since their number decides the model's channels.
  void open(const Config& config, const io::Metadata& of_weights);
  void save(io::Metadata& metadata) const;

  /// The samples of `data.train` or `data.val`, by name. Those are a folder, or a list of names.
  /// Without `needs_masks`, they may also be a plain folder of images, or one image.
  std::vector<Pair> find(Context& context, bool of_val, bool needs_masks) const;

 private:
  std::vector<std::string> images_ = {"images/*"};
  std::string masks_ = "masks/*";
  std::optional<std::string> val_masks_;
  bool keeps_repeats_ = false;
};

}  // namespace lockstep::trainer::segment
