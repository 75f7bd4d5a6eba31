#include "mosaic.h"

namespace lockstep::trainer::segment {
namespace {

constexpr int64_t kLogitsInStrip = 1 << 22;

// The last window ends with the scene, and so may overlap more.
std::vector<int64_t> window_starts(int64_t side, int64_t window, double overlap,
                                   std::vector<float>& cover) {
  const auto stride =
      std::max<int64_t>(std::llround(static_cast<double>(window) * (1 - overlap)), 1);
  std::vector<int64_t> starts{0};
  while (starts.back() + window < side)
    starts.push_back(std::min(starts.back() + stride, side - window));
  cover.assign(side, 0);
  for (const int64_t start : starts) {
    for (int64_t place = start; place < start + window; ++place) ++cover[place];
  }
  return starts;
}

}  // namespace

Mosaic::Mosaic(Size own, Size size, Size window, double overlap, Sink sink)
    : own_(own), size_(size), sink_(std::move(sink)) {
  window = {std::min(window.height, size.height), std::min(window.width, size.width)};
  const auto lefts = window_starts(size.width, window.width, overlap, column_cover_);
  for (const int64_t top : window_starts(size.height, window.height, overlap, row_cover_)) {
    for (const int64_t left : lefts) windows_.push_back({top, left, window.height, window.width});
  }
}

void Mosaic::add(const at::Tensor& logits) {
  const data::Region window = windows_[added_++];
  if (windows_.size() == 1) return finish_rows(0, logits);
  if (!band_.defined()) band_ = logits.new_zeros({logits.size(0), window.height, size_.width});
  band_.narrow(2, window.left, window.width).add_(logits);
  if (window.left + window.width < size_.width) return;

  const int64_t rows =
      (added_ < windows_.size() ? windows_[added_].top : size_.height) - window.top;
  const auto on_device = [&](const std::vector<float>& cover) {
    return at::tensor(cover).to(band_.device());
  };
  finish_rows(window.top, band_.narrow(1, 0, rows)
                              .div_(on_device(row_cover_).narrow(0, window.top, rows).unsqueeze(1))
                              .div_(on_device(column_cover_)));
  // The overlap moves up, for the next row of windows.
  const int64_t shared = window.height - rows;
  band_.narrow(1, 0, shared).copy_(band_.narrow(1, rows, shared).clone());
  band_.narrow(1, shared, rows).zero_();
}

// Bilinear, as F.interpolate without align_corners. The rows are mixed here, since that operator
// cannot make a part of its result.
void Mosaic::finish_rows(int64_t top, const at::Tensor& logits) {
  const int64_t end = top + logits.size(1);
  const int64_t most = std::max<int64_t>(kLogitsInStrip / (logits.size(0) * own_.width), 1);
  if (own_ == size_) {
    for (const at::Tensor& strip : logits.split(most, 1))
      sink_(std::exchange(rows_done_, rows_done_ + strip.size(1)), strip);
    return;
  }
  const at::Tensor known = top == 0 ? logits : at::cat({last_row_, logits}, 1);
  const int64_t first_known = end - known.size(1);
  const double scale = static_cast<double>(size_.height) / static_cast<double>(own_.height);
  while (true) {
    std::vector<int64_t> above;
    std::vector<float> of_below;
    for (int64_t y = rows_done_; y < std::min(rows_done_ + most, own_.height); ++y) {
      const double place = std::max(((static_cast<double>(y) + 0.5) * scale) - 0.5, 0.0);
      if (place >= static_cast<double>(end - 1) && end < size_.height) break;
      above.push_back(static_cast<int64_t>(place) - first_known);
      of_below.push_back(static_cast<float>(place - std::floor(place)));
    }
    if (above.empty()) break;
    const at::Tensor upper = at::tensor(above).to(known.device());
    const at::Tensor mixed =
        at::lerp(known.index_select(1, upper),
                 known.index_select(1, (upper + 1).clamp_max(known.size(1) - 1)),
                 at::tensor(of_below).to(known.device()).unsqueeze(1));
    sink_(rows_done_,
          at::upsample_bilinear2d(mixed.unsqueeze(0), {mixed.size(1), own_.width}, false)[0]);
    rows_done_ += mixed.size(1);
  }
  last_row_ = logits.narrow(1, logits.size(1) - 1, 1).clone();
}

}  // namespace lockstep::trainer::segment
