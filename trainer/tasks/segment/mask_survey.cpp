#include "mask_survey.h"

#include <future>
#include <mutex>
#include <thread>

namespace lockstep::trainer::segment {
namespace {

constexpr size_t kMostPixelsInMask = 1 << 12;
constexpr size_t kMostPixelsInSurvey = 1 << 18;
// Each thread holds a whole mask.
constexpr int64_t kMostThreads = 16;

MaskPixel pixel_of(const data::StoredPixels& mask, double value) {
  MaskPixel pixel{.value = std::isnan(value) ? -INFINITY : value};
  pixel.colour = pixel.value;
  pixel.is_missing =
      mask.missing && (value == *mask.missing || (std::isnan(value) && std::isnan(*mask.missing)));
  if (mask.palette.defined()) {
    pixel.in_palette = true;
    if (value >= static_cast<double>(mask.palette.size(0))) return pixel;
    const uint8_t* const rgb = mask.palette.data_ptr<uint8_t>() + (3 * static_cast<int64_t>(value));
    pixel.colour = static_cast<double>(colour_value(rgb[0], rgb[1], rgb[2]));
  } else if (mask.white < 255 && mask.values.scalar_type() == at::kByte) {
    pixel.in_palette = true;
    pixel.colour = std::round(value * 255 / mask.white);
  }
  return pixel;
}

template <class Stored>
void visit_runs(const data::StoredPixels& mask, const at::Tensor& values, const auto& visit) {
  const auto* const first = static_cast<const Stored*>(values.data_ptr());
  const auto* const alpha =
      mask.alpha.defined() ? static_cast<const Stored*>(mask.alpha.data_ptr()) : nullptr;
  const int64_t step = values.stride(1);
  const int64_t bands = values.size(2);
  const int64_t count = values.size(0) * values.size(1);
  for (int64_t start = 0, end = 0; start < count; start = end) {
    const Stored* const own = first + (start * step);
    const auto is_alike = [&](int64_t place) {
      const Stored* const other = first + (place * step);
      return other[0] == own[0] && (bands == 1 || (other[1] == own[1] && other[2] == own[2])) &&
             (alpha == nullptr || alpha[place * step] == alpha[start * step]);
    };
    end = start + 1;
    while (end < count && is_alike(end)) ++end;
    MaskPixel pixel =
        pixel_of(mask, bands == 1 ? static_cast<double>(own[0])
                                  : static_cast<double>(colour_value(own[0], own[1], own[2])));
    if (alpha != nullptr) pixel.alpha = alpha[start * step];
    if (!visit(pixel, end - start)) return;
  }
}

// It is empty if they are too varied.
std::set<MaskPixel> distinct_pixels(const data::StoredPixels& mask) {
  std::set<MaskPixel> found;
  for_each_run(mask, [&](const MaskPixel& pixel, int64_t /*length*/) {
    found.insert(pixel);
    if (pixel.value != std::floor(pixel.value) || found.size() > kMostPixelsInMask) found.clear();
    return !found.empty();
  });
  return found;
}

void add_mask(MaskSurvey& survey, const std::set<MaskPixel>& pixels, int64_t index) {
  const MaskSurvey::Masks one{1, index};
  if (pixels.empty() || survey.pixels.size() > kMostPixelsInSurvey)
    return survey.too_varied.add(one);
  std::map<double, double> places;
  std::map<double, bool> are_hidden;
  bool has_twins = false;
  bool has_shape = false;
  for (const MaskPixel& pixel : pixels) {
    survey.pixels[pixel].add(one);
    const bool is_hidden = pixel.alpha == 0;
    has_twins |= places.emplace(pixel.colour, pixel.value).first->second != pixel.value;
    has_shape |= are_hidden.emplace(pixel.value, is_hidden).first->second != is_hidden;
  }
  if (has_twins) survey.with_twins.add(one);
  if (has_shape) survey.with_shape_in_alpha.add(one);
}

}  // namespace

int64_t colour_value(int64_t red, int64_t green, int64_t blue) {
  return red == green && red == blue ? red : kColour | (red << 16) | (green << 8) | blue;
}

void for_each_run(const data::StoredPixels& mask,
                  const std::function<bool(const MaskPixel&, int64_t)>& visit) {
  const at::ScalarType dtype = mask.values.scalar_type();
  if (dtype == at::kByte) return visit_runs<uint8_t>(mask, mask.values, visit);
  if (dtype == at::kUInt16) return visit_runs<uint16_t>(mask, mask.values, visit);
  visit_runs<float>(mask, mask.values.to(at::kFloat), visit);
}

MaskSurvey survey_masks(const Config& config, int64_t count,
                        const std::function<data::StoredPixels(int64_t)>& read) {
  MaskSurvey survey;
  std::mutex mutex;
  in_threads(config, count, [&](int64_t index) {
    try {
      const std::set<MaskPixel> pixels = distinct_pixels(read(index));
      const std::scoped_lock lock(mutex);
      add_mask(survey, pixels, index);
    } catch (const std::invalid_argument&) {
      const std::scoped_lock lock(mutex);
      survey.unreadable.add({1, index});
    }
  });
  return survey;
}

void in_threads(const Config& config, int64_t count, const std::function<void(int64_t)>& work) {
  const int64_t cores = std::min<int64_t>(std::thread::hardware_concurrency(), kMostThreads);
  const int64_t wanted = config.get<std::optional<int64_t>>("data.workers").value_or(cores);
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> threads(std::max<int64_t>(std::min(wanted, count), 1));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (int64_t index = next++; index < count; index = next++) work(index);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace lockstep::trainer::segment
