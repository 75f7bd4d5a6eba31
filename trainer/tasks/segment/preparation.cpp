#include "preparation.h"

namespace lockstep::trainer::segment {

// A strip at a time, since the scene may be vast.
data::ValueRange Preparation::range_of(const Scene& scene) const {
  if (!min_max) return {0, 1};
  const int64_t rows = std::max<int64_t>((1 << 18) / scene.size.width, 1);
  data::ValueRange range{INFINITY, -INFINITY};
  for (int64_t top = 0; top < scene.size.height; top += rows) {
    const data::Region strip{top, 0, std::min(rows, scene.size.height - top), scene.size.width};
    const auto [low, high] = scene.pixels(scene.size, strip).permute({1, 2, 0}).aminmax();
    range = {std::min(range.low, low.item<double>()), std::max(range.high, high.item<double>())};
  }
  return range.low < range.high ? range : data::ValueRange{range.low, range.low + 1};
}

Size Preparation::resized(Size own) const {
  if (stretches) return size;
  if (fit.empty()) return own;
  const auto [shorter, longer] = std::minmax(own.height, own.width);
  const double factor = std::min(static_cast<double>(fit[0]) / static_cast<double>(longer),
                                 static_cast<double>(fit[1]) / static_cast<double>(shorter));
  const auto scaled = [&](int64_t side) {
    return std::max<int64_t>(std::llround(factor * static_cast<double>(side)), 1);
  };
  return {scaled(own.height), scaled(own.width)};
}

std::function<void(const at::Tensor&)> Preparation::normalizer(data::ValueRange range) const {
  if (mean.empty()) return [](const at::Tensor&) {};
  const auto [low, high] = range;
  // The terms are repeated for a run of pixels, so that the loop over them is a long one.
  constexpr size_t kRun = 64;
  std::vector<float> factors;
  std::vector<float> offsets;
  for (size_t at = 0; at < kRun * mean.size(); ++at) {
    const size_t channel = at % mean.size();
    factors.push_back(static_cast<float>(1 / ((high - low) * std[channel])));
    offsets.push_back(static_cast<float>(-((low / (high - low)) + mean[channel]) / std[channel]));
  }
  return [factors, offsets](const at::Tensor& pixels) {
    auto* values = pixels.data_ptr<float>();
    for (int64_t left = pixels.numel(); left > 0; left -= std::ssize(factors)) {
      const int64_t count = std::min(left, std::ssize(factors));
      for (int64_t at = 0; at < count; ++at) values[at] = (values[at] * factors[at]) + offsets[at];
      values += count;
    }
  };
}

at::Tensor resize_labels(const at::Tensor& labels, Size scaled, const data::Region& window) {
  const Size own = size_of(labels);
  const auto nearest = [](int64_t place, int64_t from, int64_t to) {
    return ((2 * place) + 1) * from / (2 * to);
  };
  std::vector<int64_t> columns(window.width);
  for (int64_t x = 0; x < window.width; ++x)
    columns[x] = nearest(window.left + x, own.width, scaled.width);
  const at::Tensor result = at::empty({window.height, window.width}, at::kShort);
  auto* target = result.data_ptr<int16_t>();
  for (int64_t y = window.top; y < window.top + window.height; ++y) {
    const int16_t* const row =
        labels.data_ptr<int16_t>() + (nearest(y, own.height, scaled.height) * own.width);
    for (const int64_t column : columns) *target++ = row[column];
  }
  return result;
}

std::vector<int64_t> count_pixels(const at::Tensor& labels, int64_t classes) {
  std::vector<int64_t> counts(classes + 1);
  const int16_t* const end = labels.data_ptr<int16_t>() + labels.numel();
  for (const int16_t* run = labels.data_ptr<int16_t>(); run != end;) {
    const int16_t* const next =
        std::find_if(run, end, [&](int16_t label) { return label != *run; });
    counts[*run == kIgnored ? classes : *run] += next - run;
    run = next;
  }
  return counts;
}

}  // namespace lockstep::trainer::segment
