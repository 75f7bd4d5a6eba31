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
  struct Backward {
    /// Whether it was `loss.backward()`, and whether it ended with a reduction.
    bool is_plain;
    bool is_synchronized;
    /// The size of the loader's latest batch over all ranks, or 0.
    int64_t batch_size;
    /// If the loss has a term over the whole batch: the name of the node that leads to it.
    std::string_view whole_batch_node;
  };

  virtual ~Observer() = default;

  /// This rank's gradients of one bucket are about to be summed.
  virtual void on_send(const at::Tensor& /*gradients*/) {}
  /// What this rank tells the others at the end of a reduction.
  virtual std::string note() { return {}; }
  /// Collective. The reduction is over, and these are the ranks' notes.
  virtual void on_reduction(const std::vector<std::string>& /*notes*/, Site /*site*/) {}
  virtual void on_backward(const Backward& /*backward*/) {}
  /// `autograd::grad` is about to compute gradients of the model's parameters.
  virtual void on_grad_call() {}
  /// A backward has given a gradient to a tensor that is in no attached model.
  virtual void on_foreign_leaf(const at::Tensor& /*leaf*/, bool /*reached_a_model*/) {}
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
  Replica(ProcessGroup group, ModelView model, DataParallelOptions options, Site site);

  Communicator& communicator() const { return group.communicator(); }
  /// The parameters that pass a test, or all of them.
  std::vector<Parameter*> select(const std::function<bool(const Parameter&)>& test = nullptr);
  /// Collective, once the hooks are in place. Gives every rank rank 0's weights and buffers.
  void start();
  /// Throws if a parameter has been added, removed or replaced.
  void check_structure() const;

  const ProcessGroup group;
  const ModelView model;
  DataParallelOptions options;
  /// Where the model was attached.
  const Site site;
  /// How many models were attached to the group before it.
  const int64_t number;
  /// Tells its collectives from those of the group's other models. It is empty for the first.
  const std::string suffix;
  /// The first lists a tied parameter under each of its names, and the second lists it once.
  const NamedTensors named_parameters = model.parameters();
  std::deque<Parameter> parameters;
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
  /// Collective. Throws if weights must not be saved, since they are NaN or have drifted apart.
  void check_before_saving(Site site) const;

  std::map<int64_t, Replica*> by_number;
};

}  // namespace lockstep::detail
