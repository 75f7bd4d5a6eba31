#pragma once

#include <lockstep/data/images.h>
#include <lockstep/trainer/context.h>

namespace lockstep::trainer::segment {

/// A colour is one number, from this one on, which is beyond all that a mask can store.
inline constexpr int64_t kColour = int64_t{1} << 40;
/// That number. A grey is its level.
int64_t colour_value(int64_t red, int64_t green, int64_t blue);

/// All that a mask's pixel could be read by.
struct MaskPixel {
  /// The stored number or colour. NaN is -infinity here, so that pixels have an order.
  double value = 0;
  /// What it looks like. That differs from the value in a palette, and in grey of under 8 bits.
  double colour = 0;
  bool in_palette = false;
  std::optional<double> alpha = {};
  /// The file declares this value as missing data.
  bool is_missing = false;

  auto operator<=>(const MaskPixel&) const = default;
};

/// Visits each run of equal pixels in a mask of one or three bands, until `visit` returns false.
void for_each_run(const data::StoredPixels& mask,
                  const std::function<bool(const MaskPixel&, int64_t length)>& visit);

/// What occurs in the masks of a whole set.
struct MaskSurvey {
  /// How many masks have something, and the index of the first.
  struct Masks {
    void add(const Masks& more) {
      count += more.count;
      first = std::min(first, more.first);
    }

    int64_t count = 0;
    int64_t first = INT64_MAX;
  };

  std::map<MaskPixel, Masks> pixels;
  /// Two places that the mask uses in its palette have one colour.
  Masks with_twins;
  /// One value is both transparent and visible in the mask.
  Masks with_shape_in_alpha;
  /// These are not in `pixels`. Fractions and thousands of values are too varied to be listed.
  Masks unreadable;
  Masks too_varied;
};

/// Reads them all, on several threads. `read` throws std::invalid_argument for a bad one.
MaskSurvey survey_masks(const Config& config, int64_t count,
                        const std::function<data::StoredPixels(int64_t)>& read);

/// Calls `work` for each index below `count`, on as many threads as `data.workers` or the cores
/// allow.
void in_threads(const Config& config, int64_t count, const std::function<void(int64_t)>& work);

}  // namespace lockstep::trainer::segment
