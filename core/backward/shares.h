#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace lockstep::detail {

/// One pass of a loader over its data, as far as backward needs to know of it.
struct LoaderPass {
  /// The loop has asked for a batch past the last.
  void complete();

  /// Whether the user's loop is still running, and whether it has seen all batches.
  bool is_open = true;
  bool is_complete = false;
  /// Each rank's rows of the latest batch.
  std::vector<int64_t> rows;
  /// Those of the batches that a loss may come from, where an even split is an empty list. Equal
  /// ones in a row are listed once, with their number.
  std::deque<std::pair<std::vector<int64_t>, int64_t>> splits;
  /// How many batches no backward has followed, and how many the first backward found so. If that
  /// is several, the loop may be reading ahead.
  int64_t unused = 0;
  int64_t depth = 0;
  /// Whether gradients were enabled for the latest batch.
  bool had_gradients = false;
};

/// Knows which shares lockstep's loaders have handed out, so that a plain `backward()` can weigh
/// the ranks by their rows. All ranks come to the same conclusions without a collective.
class Shares {
 public:
  explicit Shares(int rank) : rank_(rank) {}

  /// It forgets a pass when that is destroyed.
  void hand_out(const std::shared_ptr<LoaderPass>& pass, std::vector<int64_t> rows);
  /// A backward has used the batches so far.
  void consume();

  /// This rank's rows of the batch in hand, over the mean of all ranks' rows. It is 1 without a
  /// batch, and is empty if it is not clear which batch the loss comes from, and that matters.
  std::optional<double> weight() const;
  /// Returns such a weight, and throws if it is empty.
  static double require(std::optional<double> weight);

  /// Whether a running loop has handed this rank that many rows, of a larger batch.
  bool is_share(int64_t rows) const;
  /// A number that changes with each batch. It is 0 while no loop is running.
  int64_t batch_number() const;

 private:
  /// The latest to hand out a batch comes last.
  std::vector<std::shared_ptr<LoaderPass>> passes() const;

  int rank_;
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<LoaderPass>> passes_;
  int64_t batches_ = 0;
};

}  // namespace lockstep::detail
