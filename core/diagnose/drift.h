#pragma once

#include <atomic>
#include <map>

#include <lockstep/core/params/parameter_state.h>

namespace lockstep::detail {

/// Finds out whether the ranks' weights have drifted apart, by comparing checksums.
///
/// A difference proves drift when the weights are saved, stepped or detached. During backward it
/// may not: methods such as SAM perturb the weights on each rank, and put them back before the
/// step. So there one parameter that differs is watched, to see whether all ranks come back to one
/// value. A program that takes its perturbation off by subtraction comes back only to within
/// rounding. That is tolerated, and each full comparison then copies rank 0's weights.
class DriftCheck {
 public:
  explicit DriftCheck(Replica& replica);

  /// The ranks have just been given the same weights.
  void start();

  /// One for each parameter.
  std::vector<uint64_t> own_checksums() const;

  /// Throws if a parameter has been added, removed or replaced.
  void check_structure() const;
  /// Collective. Throws, naming the parameter and the ranks, unless all hold the same weights.
  void compare(Site site);
  /// Collective. Does so if a difference is being watched.
  void compare_if_suspect(Site site);
  /// Not collective. The comparison takes place during the ranks' next host collective, or when the
  /// group ends.
  void compare_on_detaching();
  /// While the result lives, the weights are stand-ins that need not be the same on all ranks.
  Scope suspend();

  /// This rank has computed gradients that were not reduced, so it may perturb its weights by them.
  void note_local_gradients() { has_local_gradients_ = true; }
  /// The same for `autograd::grad`. A loop that trains with those never reduces, so this compares
  /// the replicas every so many calls, without being collective.
  void note_grad_call();

  /// What this rank tells the others at the end of a reduction.
  std::string note();
  /// Collective. Takes every rank's note, and compares the replicas if that is due.
  void after_reduction(const std::vector<std::string>& notes, Site site);

 private:
  /// How a parameter has been written to.
  struct History {
    WriteMark mark;
    /// Between the last two reductions. Getting other memory counts as very many.
    int64_t writes = 0;
    int64_t most_writes = 0;
  };
  struct Watch {
    size_t parameter;
    std::vector<int> differing_ranks;
    /// The checksums of all the values that the parameter has had since, and their norms.
    std::map<uint64_t, double> seen;
    Scope observer = {};
  };

  double norm_of(size_t parameter) const;
  double rounding_error() const;
  bool remove_rounding_errors(size_t parameter, Site site);
  void compare_later(const std::string& occasion, bool ignores_loads_on_rank_zero);
  /// Whether the reduction that has just ended gave that parameter a gradient.
  bool trains(size_t parameter) const;
  void compare_in_backward(bool after_local_gradients, Site site);
  void review_watch(Site site);
  [[noreturn]] void report_drift(size_t parameter, const std::vector<int>& ranks);

  Replica& replica_;
  /// Tied parameters are listed under each of their names.
  std::vector<std::pair<std::string, at::Tensor>> named_parameters_;
  std::vector<History> histories_;
  std::unique_ptr<Watch> watch_;
  int64_t reductions_ = 0;
  /// Whether the ranks' weights have differed in backward by more than rounding.
  bool perturbs_ = false;
  std::atomic<int64_t> grad_calls_ = 0;
  std::atomic<bool> has_local_gradients_ = false;
  int suspensions_ = 0;
  bool reported_ = false;
};

}  // namespace lockstep::detail
