#pragma once

#include <lockstep/core/backward/reducer.h>
#include <lockstep/core/diagnose/drift.h>
#include <lockstep/core/diagnose/model_warnings.h>
#include <lockstep/core/params/buffers.h>

namespace lockstep::detail {

/// This rank's copy of an attached model, with everything that lockstep keeps for it.
class Replica {
 public:
  /// Collective. Checks that the ranks have the same model, and lays it out. `owner` keeps the
  /// model alive, if the user does not.
  Replica(ProcessGroup group, torch::nn::Module& model, DataParallelOptions options, Site site,
          Scope owner = nullptr);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  const ProcessGroup& group() const { return group_; }
  Communicator& communicator() const { return group_.communicator(); }
  torch::nn::Module& model() const { return model_; }
  const DataParallelOptions& options() const { return options_; }
  /// Where the model was attached.
  Site site() const { return site_; }
  /// How many models were attached to the group before it.
  int64_t number() const { return number_; }
  /// Tells its collectives from those of the group's other models. It is empty for the first.
  const std::string& label_suffix() const { return label_suffix_; }

  /// A tied parameter is listed once.
  std::deque<ParameterState>& parameters() { return parameters_; }
  Buffers& buffers() { return buffers_; }
  Layout& layout() { return *layout_; }
  Reducer& reducer() { return *reducer_; }
  NonFiniteCheck& non_finite() { return non_finite_; }
  DriftCheck& drift() { return drift_; }

  /// Collective, once the hooks are in place. Gives every rank rank 0's weights and buffers.
  void start();
  /// Collective. Ends an accumulation: reduces the gradients, broadcasts the buffers, and runs the
  /// checks. See `Reducer::finish`.
  Totals finish_reduction(Site site, const std::optional<Totals>& leaders);
  /// Collective. Does `Reducer::equalize`, and broadcasts the buffers as a reduction would.
  Totals equalize(const std::optional<Totals>& leaders);
  /// Collective. Throws if the weights must not be saved, since they are NaN or have drifted apart.
  void check_before_saving(Site site);
  /// Not collective. What it finds is printed, and the job's exit status is then not 0.
  void detach() noexcept;

 private:
  void list_parameters(bool audits_devices);
  void fill_whole_tensors(const nn::Weights& weights);

  Scope owner_;
  ProcessGroup group_;
  torch::nn::Module& model_;
  DataParallelOptions options_;
  Site site_;
  int64_t number_;
  std::string label_suffix_;
  std::deque<ParameterState> parameters_;
  Buffers buffers_;
  NonFiniteCheck non_finite_;
  DriftCheck drift_;
  ModelWarnings warnings_;
  std::shared_ptr<Layout> layout_;
  std::unique_ptr<Reducer> reducer_;
};

/// The attached models that some tensors belong to, in the order in which they were attached.
class ReplicaSet {
 public:
  void add(const at::Tensor& tensor);
  /// Collective. Calls `Replica::check_before_saving` of each.
  void check_before_saving(Site site) const;
  /// Has a skipped step go back to the buffers that were loaded, and not to those before them.
  void after_loading() const;

 private:
  std::map<int64_t, Replica*> replicas_;
};

}  // namespace lockstep::detail
