#pragma once

#include <deque>

#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/params/buffers.h>
#include <lockstep/core/params/layout.h>
#include <lockstep/core/params/linear_shortcuts.h>

namespace lockstep::detail {

/// Watches an attached model, and warns or throws. It changes no weight and no gradient.
class Observer {
 public:
  virtual ~Observer() = default;

  /// This rank's gradients of one bucket are about to be summed.
  virtual void on_send(const at::Tensor& /*gradients*/) {}
  /// What this rank tells the others at the end of a reduction.
  virtual std::string note() { return {}; }
  /// Collective. The reduction is over, and these are the ranks' notes.
  virtual void on_reduction(const std::vector<std::string>& /*notes*/, Site /*site*/) {}
  /// A backward is ending, with a reduction or without one.
  virtual void on_backward(bool /*is_synchronized*/) {}
  /// `autograd::grad` is about to compute gradients of the model's parameters.
  virtual void on_grad_call() {}
  /// Collective. lockstep's optimizer is about to step, and may overwrite the user's edits.
  virtual void on_step(bool /*overwrites_edits*/) {}
  /// Collective. It throws if the weights must not be saved.
  virtual void on_save(Site /*site*/) {}
  /// Not collective.
  virtual void on_detach() {}
};

/// This rank's copy of an attached model: its tensors, and how they are laid out over the ranks.
struct Replica {
  /// Collective. Checks that the ranks have the same model, and lays it out.
  Replica(ProcessGroup group, ModelView model, DataParallelOptions options, bool sees_whole_batch,
          Site site);

  Communicator& communicator() const { return group.communicator(); }
  /// The parameters that pass a test, or all of them.
  std::vector<Parameter*> select(const std::function<bool(const Parameter&)>& test = nullptr);
  /// Collective, once the hooks are in place. Gives every rank rank 0's weights and buffers.
  void start();
  /// Throws if a parameter has been added, removed or replaced.
  void check_structure() const;
  /// Collective. Throws if the weights must not be saved, since they are NaN or have drifted apart.
  void check_before_saving(Site site);
  bool shares_buffers() const { return options.broadcast_buffers.value_or(true); }

  const ProcessGroup group;
  const ModelView model;
  DataParallelOptions options;
  /// Whether it is a `DataParallel`, so that every rank computes the loss of the whole batch.
  const bool sees_whole_batch;
  /// Where the model was attached.
  const Site site;
  /// How many models were attached to the group before it.
  const int64_t number;
  /// Tells its collectives from those of the group's other models. It is empty for the first.
  const std::string suffix;
  /// The first lists a tied parameter under each of its names, and the second lists it once.
  const NamedTensors named_parameters = model.parameters();
  std::deque<Parameter> parameters;
  LateChecks late_checks{communicator(), suffix};
  Buffers buffers;
  std::shared_ptr<Layout> layout;
  WeightCasts weight_casts;
  /// How many EMAs have swapped their weights in. Those need not be the same on all ranks.
  int swapped_weights = 0;
  std::vector<std::shared_ptr<Observer>> observers;
};

/// The attached models that some tensors belong to, in the order in which they were attached.
struct ReplicaSet {
  void add(const at::Tensor& tensor);
  void check_before_saving(Site site) const;

  std::map<int64_t, Replica*> by_number;
};

}  // namespace lockstep::detail
