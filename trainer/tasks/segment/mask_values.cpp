#include "mask_values.h"

#include <charconv>

#include <fmt/format.h>

#include <lockstep/io/json.h>

namespace lockstep::trainer::segment {
namespace {

// A colour is one number, beyond all that a mask can store. Grey is its level.
constexpr int64_t kColour = int64_t{1} << 40;

int64_t colour_value(int64_t red, int64_t green, int64_t blue) {
  return red == green && red == blue ? red : kColour | (red << 16) | (green << 8) | blue;
}

std::string value_text(double value) {
  return value >= kColour && value < 2 * kColour
             ? fmt::format("the colour #{:06x}", static_cast<int64_t>(value) - kColour)
             : fmt::format("the value {}", value);
}

int64_t parse_value(const Config& config, const std::string& key, const std::string& text) {
  const bool is_colour = text.size() == 7 && text[0] == '#';
  const char* const end = text.data() + text.size();
  int32_t value = 0;
  const auto parsed =
      std::from_chars(text.data() + (is_colour ? 1 : 0), end, value, is_colour ? 16 : 10);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    config.refuse(key, fmt::format("\"{:.40}\" is neither a whole number nor a colour such as "
                                   "\"#800000\", which needs its quotes.",
                                   text));
  }
  return is_colour ? colour_value(value >> 16, (value >> 8) & 255, value & 255) : value;
}

// A palette's places are the classes, as in VOC. But an optimiser gives a grey mask a palette of
// its levels, in any order, and then those levels are the classes.
bool is_grey_in_disguise(const at::Tensor& palette, int64_t classes) {
  if (!palette.defined()) return false;
  const at::Tensor levels = palette.select(1, 0).to(at::kInt);
  const at::Tensor is_class = levels < std::max<int64_t>(classes, 2);
  const at::Tensor tells = classes == 1 ? levels > 0 : is_class & (levels > 0);
  return (palette == levels.unsqueeze(1)).all().item<bool>() &&
         (is_class | (levels == 255)).all().item<bool>() && tells.any().item<bool>();
}

// A mask is made of long runs, so a value is looked up only where it changes.
template <class Stored, class Look>
void map_pixels(const at::Tensor& values, int16_t* labels, const Look& look) {
  const auto* pixel = static_cast<const Stored*>(values.data_ptr());
  const int64_t step = values.stride(1);
  const int64_t last = values.size(2) - 1;
  const Stored* known = nullptr;
  int16_t label = 0;
  for (int64_t left = values.size(0) * values.size(1); left > 0; --left, pixel += step) {
    if (known == nullptr || pixel[0] != known[0] ||
        (last > 0 && (pixel[1] != known[1] || pixel[last] != known[last]))) {
      label = look(last == 0 ? static_cast<double>(pixel[0])
                             : static_cast<double>(colour_value(pixel[0], pixel[1], pixel[last])));
      known = pixel;
    }
    *labels++ = label;
  }
}

}  // namespace

void MaskValues::declare(Keys& keys) {
  keys.add("data.mask_values", &listed_);
  keys.add("data.mask_values", &mapped_).at_least(0).at_most(1e4);
  keys.add("data.ignore_values", &ignored_);
  keys.add("data.reduce_zero_label", &reduce_zero_label_).saved_with_weights();
  keys.add("data.mask_threshold", &threshold_).saved_with_weights();
}

void MaskValues::open(const Config& config, const io::Metadata& of_weights) {
  for (size_t label = 0; label < listed_.size(); ++label)
    mapped_.emplace_back(listed_[label], label);
  try {
    if (mapped_.empty() && of_weights.contains("mask_values"))
      mapped_ = io::parse_json(of_weights.at("mask_values"));
    if (!ignored_ && of_weights.contains("ignore_values"))
      ignored_ = io::parse_json(of_weights.at("ignore_values")).get<std::vector<std::string>>();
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
  if (ignored_) return;
  // These are PyTorch's own ignore_index, and that of most data sets.
  table_.emplace(-100, kIgnored);
  if (num_classes > 1 && num_classes + (reduce_zero_label_ ? 1 : 0) <= 255)
    table_.emplace(255, kIgnored);
}

int16_t MaskValues::label_of(double value, const std::string& name) const {
  const bool is_whole = value == std::floor(value) && std::abs(value) < 2 * kColour;
  const auto found = is_whole ? table_.find(static_cast<int64_t>(value)) : table_.end();
  if (found != table_.end()) return found->second;
  const bool is_colour = is_whole && value >= kColour;
  if (threshold_) {
    const auto channel = [&](int shift) {
      return static_cast<uint8_t>(static_cast<int64_t>(value) >> shift);
    };
    return (is_colour ? std::max({channel(0), channel(8), channel(16)}) : value) >= *threshold_ ? 1
                                                                                                : 0;
  }
  if (mapped_.empty() && is_whole) {
    const double label = value - (reduce_zero_label_ ? 1 : 0);
    if (value >= 0 && label < static_cast<double>(std::max<int64_t>(num_classes_, 2)))
      return static_cast<int16_t>(label);
    if (num_classes_ == 1 && (value == 255 || value == 65535)) return 1;
  }

  std::string advice = fmt::format(
      "The classes go from 0 to {}. Raise model.num_classes, or set data.mask_values or "
      "data.ignore_values.",
      num_classes_ - 1);
  if (!mapped_.empty()) {
    advice = "Add it to data.mask_values or to data.ignore_values.";
  } else if (is_colour) {
    advice = "List the colours of the classes in data.mask_values.";
  } else if (num_classes_ == 1) {
    advice = "A binary mask has 0, and 1 or 255. If it was smoothed, set data.mask_threshold.";
  }
  throw std::invalid_argument(
      fmt::format("{}: this mask has {}, which is no class. {}", name, value_text(value), advice));
}

at::Tensor MaskValues::labels(const data::StoredPixels& mask, const std::string& name) const {
  const at::Tensor& values = mask.values;
  if (values.size(2) != 1 && values.size(2) != 3) {
    throw std::invalid_argument(fmt::format(
        "{}: this mask has {} bands. Save the class numbers in one.", name, values.size(2)));
  }
  const int64_t colours = mask.palette.defined() ? mask.palette.size(0) : 0;
  const uint8_t* const palette = colours > 0 ? mask.palette.data_ptr<uint8_t>() : nullptr;
  if (mask.is_lossy && !threshold_) {
    throw std::invalid_argument(name +
                                ": JPEG changes a mask's values. Save it as PNG, or for a binary "
                                "task set data.mask_threshold.");
  }
  const bool by_colour =
      has_colours_ || threshold_ || is_grey_in_disguise(mask.palette, num_classes_);
  // A threshold is on the scale of 8 bits, also for a file that has fewer.
  const bool is_shallow = mask.white < 255 && values.scalar_type() == at::kByte;
  const auto look = [&](double value) {
    if (threshold_ && palette == nullptr && is_shallow) value *= 255 / mask.white;
    if (!by_colour || palette == nullptr || value >= static_cast<double>(colours))
      return label_of(value, name);
    const uint8_t* const colour = palette + (3 * static_cast<int64_t>(value));
    return label_of(static_cast<double>(colour_value(colour[0], colour[1], colour[2])), name);
  };
  const at::Tensor labels = at::empty({values.size(0), values.size(1)}, at::kShort);
  if (values.scalar_type() == at::kByte) {
    map_pixels<uint8_t>(values, labels.data_ptr<int16_t>(), look);
  } else if (values.scalar_type() == at::kUInt16) {
    map_pixels<uint16_t>(values, labels.data_ptr<int16_t>(), look);
  } else {
    map_pixels<float>(values.to(at::kFloat), labels.data_ptr<int16_t>(), look);
  }
  return labels;
}

}  // namespace lockstep::trainer::segment
