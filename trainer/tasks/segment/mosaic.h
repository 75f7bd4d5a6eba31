#pragma once

#include <lockstep/trainer/tasks/segment/scenes.h>

namespace lockstep::trainer::segment {

/// Puts a scene's logits together from those of its windows, and resizes them. It hands them on a
/// strip at a time, so that those of a whole scene never exist.
class Mosaic {
 public:
  /// Gets [classes, rows, width] at the scene's own size, from the top down.
  using Sink = std::function<void(int64_t top, const at::Tensor& logits)>;

  /// `size` is that at which the model sees the scene. Neighbouring windows share the part
  /// `overlap` of their side, and there their logits are averaged.
  Mosaic(Size own, Size size, Size window, double overlap, Sink sink);

  /// Row by row.
  const std::vector<data::Region>& windows() const { return windows_; }
  /// The logits [classes, height, width] of the next window.
  void add(const at::Tensor& logits);

 private:
  void finish_rows(int64_t top, const at::Tensor& logits);

  Size own_;
  Size size_;
  Sink sink_;
  std::vector<data::Region> windows_;
  size_t added_ = 0;
  /// How many windows cover each row, and each column.
  std::vector<float> row_cover_;
  std::vector<float> column_cover_;
  /// The sums over the current row of windows.
  at::Tensor band_;
  /// The last finished row, which the next strip still needs, and the rows that were handed on.
  at::Tensor last_row_;
  int64_t rows_done_ = 0;
};

}  // namespace lockstep::trainer::segment
