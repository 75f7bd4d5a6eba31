#pragma once

#include <functional>
#include <string>
#include <vector>

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

/// A collective on contiguous tensors of one dtype. For all_reduce and broadcast the two tensors
/// are one. For the others, the smaller may be this rank's slice of the larger.
struct Collective {
  enum class Kind { all_reduce, reduce_scatter, all_gather, broadcast };

  Kind kind;
  at::Tensor input;
  at::Tensor output;
  Reduce op = Reduce::sum;
  int root = 0;
  /// For a transport that `detects_non_finite`: a float for each rank. Where a sum is NaN or
  /// infinite, the transport sets it to 1 for the ranks whose input was the cause.
  at::Tensor non_finite_ranks = {};

  /// The larger of the two tensors.
  const at::Tensor& whole() const { return kind == Kind::all_gather ? output : input; }
};

/// The steps by which a transport carries out one collective. It leaves out those it has no use
/// for.
struct Transfer {
  /// Goes to all ranks with the call.
  std::string note;
  /// Runs at once on the caller's thread, while the calls are being matched.
  std::function<void()> launch;
  /// Runs on the queue just before the calls are matched, which may then stand in for a barrier.
  std::function<void()> stage;
  /// Runs on the queue, with every rank's note, once the calls have matched.
  std::function<void(const std::vector<std::string_view>&)> run;
  /// Runs on the thread that waits, after `run`.
  std::function<void()> join;
  /// Whether the device has finished. Throws if it has failed. Called from any thread, after
  /// `launch`. It is kept for a while, so after `join` it must not hold the tensors.
  std::function<bool()> finished;
};

/// What a backend implements: moving tensors between ranks that have agreed on a collective.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Must not wait for other ranks.
  virtual Transfer prepare(const Collective& collective) = 0;

  /// Collective. Zeros that this transport moves faster than other memory, or an undefined tensor.
  virtual at::Tensor allocate(int64_t /*elements*/, at::ScalarType /*dtype*/) { return {}; }

  /// The same part of each other rank's memory, if a flat tensor lies in what `allocate` gave and
  /// this rank can write there.
  virtual std::vector<at::Tensor> mirrors_of(const at::Tensor& /*tensor*/) const { return {}; }

  /// Whether it fills in `Collective::non_finite_ranks`.
  virtual bool detects_non_finite() const { return false; }

  /// False if `run` must stay on the program's own thread.
  virtual bool may_run_in_background() const { return true; }

  /// Ends the transport after a failure, releasing whoever waits for it. Called from any thread.
  virtual void abort() {}
  /// Collective. Ends it in good order.
  virtual void shut_down() {}
};

}  // namespace lockstep::detail
