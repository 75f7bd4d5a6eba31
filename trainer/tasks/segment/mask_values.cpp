#include "mask_values.h"

#include <charconv>

#include <fmt/format.h>

#include <lockstep/io/json.h>

namespace lockstep::trainer::segment {
namespace {

bool is_colour(double value) { return value >= kColour && value < 2 * kColour; }

std::string value_text(double value) {
  if (std::isinf(value)) return "a value that is not finite";
  return is_colour(value) ? fmt::format("the colour #{:06x}", static_cast<int64_t>(value) - kColour)
                          : fmt::format("the value {}", value);
}

int64_t parse_value(const Config& config, const std::string& key, const std::string& text) {
  const bool is_hex = text.size() == 7 && text[0] == '#';
  const char* const end = text.data() + text.size();
  int32_t value = 0;
  const auto parsed = std::from_chars(text.data() + (is_hex ? 1 : 0), end, value, is_hex ? 16 : 10);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    config.refuse(key, fmt::format("\"{:.40}\" is neither a whole number nor a colour such as "
                                   "\"#800000\", which needs its quotes.",
                                   text));
  }
  return is_hex ? colour_value(value >> 16, (value >> 8) & 255, value & 255) : value;
}

}  // namespace

void MaskValues::declare(Keys& keys) {
  keys.add("data.mask_values", &listed_);
  keys.add("data.mask_values", &mapped_).at_least(0).at_most(1e4);
  keys.add("data.ignore_values", &ignored_);
  keys.add("data.reduce_zero_label", &reduce_zero_label_).saved_with_weights();
  keys.add("data.mask_threshold", &threshold_).saved_with_weights();
  keys.add("data.mask_source", &source_name_)
      .one_of({"values", "colors", "alpha"})
      .saved_with_weights();
}

void MaskValues::open(const Config& config, const io::Metadata& of_weights) {
  for (size_t label = 0; label < listed_.size(); ++label)
    mapped_.emplace_back(listed_[label], label);
  try {
    if (!ignored_ && of_weights.contains("ignore_values")) {
      ignored_ = io::parse_json(of_weights.at("ignore_values")).get<std::vector<std::string>>();
      for (const auto& [text, label] : mapped_) std::erase(*ignored_, text);
    }
    if (mapped_.empty() && !threshold_ && of_weights.contains("mask_values"))
      mapped_ = io::parse_json(of_weights.at("mask_values"));
  } catch (const io::Json::exception&) {
    config.refuse("data.mask_values", "the weights' own table is damaged. Set this key.");
  }
  const auto add = [&](const std::string& key, const std::string& text, double label) {
    if (label != std::floor(label)) config.refuse(key, "a class number is a whole number.");
    if (!table_.emplace(parse_value(config, key, text), static_cast<int16_t>(label)).second)
      config.refuse(key, fmt::format("{} has two meanings. List it once.", text));
    has_colours_ |= text.starts_with('#');
    classes_in_table_ = std::max(classes_in_table_, static_cast<int64_t>(label) + 1);
  };
  for (const auto& [text, label] : mapped_) add("data.mask_values", text, label);
  for (const std::string& text : ignored_.value_or(std::vector<std::string>()))
    add("data.ignore_values", text, kIgnored);
  if (!mapped_.empty() && (reduce_zero_label_ || threshold_)) {
    config.refuse(threshold_ ? "data.mask_threshold" : "data.reduce_zero_label",
                  "set this or data.mask_values, and not both.");
  }
  if (has_colours_ || source_name_ == "colors" || (threshold_ && !source_name_))
    source_ = Source::colors;
  if (source_name_ == "alpha") source_ = Source::alpha;
}

void MaskValues::save(io::Metadata& metadata) const {
  if (!mapped_.empty()) metadata["mask_values"] = io::to_text(io::Json(mapped_));
  if (ignored_) metadata["ignore_values"] = io::to_text(io::Json(*ignored_));
}

int64_t MaskValues::classes_in_table() const { return classes_in_table_; }

void MaskValues::set_classes(const Config& config, int64_t num_classes) {
  num_classes_ = num_classes;
  if (classes_in_table_ > std::max<int64_t>(num_classes, 2)) {
    config.refuse("data.mask_values",
                  fmt::format("it names {} classes, but the model has {}. Raise model.num_classes.",
                              classes_in_table_, num_classes));
  }
  if (threshold_ && num_classes > 1)
    config.refuse("data.mask_threshold", "it is for a binary task. Set model.num_classes to 1.");
}

std::optional<double> MaskValues::number_in(const MaskPixel& pixel, Source source) {
  if (source == Source::alpha) return pixel.alpha;
  return source == Source::colors ? pixel.colour : pixel.value;
}

bool MaskValues::is_listed(double number) const {
  return !std::isnan(number) && table_.contains(number);
}

std::optional<int16_t> MaskValues::label_of(double number) const {
  if (const auto found = table_.find(number); found != table_.end()) return found->second;
  const int64_t shift = reduce_zero_label_ ? 1 : 0;
  // These are PyTorch's own ignore_index, and that of most data sets.
  if (!ignored_ &&
      (number == -100 || (number == 255 && num_classes_ > 1 && num_classes_ + shift <= 255)))
    return kIgnored;
  if (threshold_) {
    const auto channel = [&](int bits) {
      return static_cast<uint8_t>(static_cast<int64_t>(number) >> bits);
    };
    const double level =
        is_colour(number) ? std::max({channel(0), channel(8), channel(16)}) : number;
    return level >= *threshold_ ? 1 : 0;
  }
  if (!mapped_.empty() || number != std::floor(number) || number < 0) return {};
  const double label = number - static_cast<double>(shift);
  if (label < static_cast<double>(std::max<int64_t>(num_classes_, 2)))
    return static_cast<int16_t>(label);
  if (num_classes_ == 1 && (number == 255 || number == 65535)) return 1;
  return {};
}

std::optional<int16_t> MaskValues::label_of(const MaskPixel& pixel, Source source) const {
  const std::optional<double> number = number_in(pixel, source);
  const std::optional<int16_t> label = number ? label_of(*number) : std::nullopt;
  return !label && pixel.is_missing ? kIgnored : label;
}

void MaskValues::refuse(const MaskPixel& pixel, const std::string& name) const {
  const std::optional<double> number = number_in(pixel, source_);
  if (!number) {
    throw std::invalid_argument(
        name + ": this mask has no alpha, and data.mask_source is alpha. Set that to values.");
  }
  std::string advice = fmt::format(
      "The classes go from 0 to {}. Raise model.num_classes, or set data.mask_values or "
      "data.ignore_values.",
      num_classes_ - 1);
  if (!mapped_.empty()) {
    advice = "Add it to data.mask_values or to data.ignore_values.";
  } else if (is_colour(*number)) {
    advice = "List the colours of the classes in data.mask_values.";
  } else if (num_classes_ == 1) {
    advice = "A binary mask has 0, and 1 or 255. If it was smoothed, set data.mask_threshold.";
  }
  throw std::invalid_argument(fmt::format("{}: this mask has {}, which is no class. {}", name,
                                          value_text(*number), advice));
}

data::StoredPixels MaskValues::checked(data::StoredPixels mask, const std::string& name) const {
  const int64_t bands = mask.values.size(2);
  if (bands != 1 && bands != 3) {
    throw std::invalid_argument(
        fmt::format("{}: this mask has {} bands. Save the class numbers in one.", name, bands));
  }
  if (mask.is_lossy && !threshold_) {
    throw std::invalid_argument(name +
                                ": lossy compression, as in JPEG, changes a mask's values. Save "
                                "it as PNG, or for a binary task set data.mask_threshold.");
  }
  return mask;
}

at::Tensor MaskValues::labels(const data::StoredPixels& mask, const std::string& name) const {
  const at::Tensor labels = at::empty({mask.values.size(0), mask.values.size(1)}, at::kShort);
  auto* target = labels.data_ptr<int16_t>();
  for_each_run(mask, [&](const MaskPixel& pixel, int64_t length) {
    const std::optional<int16_t> label = label_of(pixel, source_);
    if (!label) refuse(pixel, name);
    target = std::fill_n(target, length, *label);
    return true;
  });
  return labels;
}

}  // namespace lockstep::trainer::segment
