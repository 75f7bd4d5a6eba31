#pragma once

#include <lockstep/core/autograd/graph.h>
#include <lockstep/core/tensors/storage.h>

namespace lockstep::detail {

/// Remembers the leaves that have got gradients and are in no attached model. They are inputs,
/// weights that nobody trains, or weights that the user has forgotten to register.
class ForeignLeaves {
 public:
  /// Returns whether the graph has a leaf that is new.
  bool add(const Graph& graph);

  /// Throws if one of these leaves, whose gradients are this rank's own, is being trained. Such a
  /// leaf comes back for batch after batch, with other values. `batch` is 0 if it is unknown.
  void refuse_trained(const std::vector<at::Tensor>& leaves, int64_t batch);

  /// These leaves are getting one process's gradient.
  void mark_weighed(const Graph& graph);
  /// Whether the graph's roots look like such leaves, so that it carries their gradient further.
  bool is_continued_by(const Graph& graph) const;

 private:
  struct Entry {
    WeakTensor leaf;
    std::vector<int64_t> sizes;
    bool is_weighed = false;
    int64_t latest_batch = 0;
    uint64_t batches = 0;
    std::optional<uint64_t> checksum = {};
  };

  std::map<const void*, Entry> entries_;
};

}  // namespace lockstep::detail
