#pragma once

#include <lockstep/comm/communicator.h>
#include <lockstep/core/model_view.h>
#include <lockstep/core/tensors/late_checks.h>

namespace lockstep::detail {

/// The buffers of an attached model. A forward may assign new tensors to them, so they are looked
/// up again after each backward.
class Buffers {
 public:
  /// The dense buffers of one dtype.
  struct Group {
    /// Sets `values`, and the buffers with it.
    void write(const at::Tensor& new_values);

    std::vector<at::Tensor> tensors;
    /// For each of them: the number of its module, then its length.
    std::vector<int64_t> places;
    /// All their values in a row.
    at::Tensor values;
    /// For each of those values, the number of its module. It is made when it is first needed.
    at::Tensor owners;
  };
  using Groups = std::map<at::ScalarType, Group>;

  Buffers(Communicator& communicator, const ModelView& model, Site site);

  /// Looks the buffers up, and returns a checksum of their dtypes and shapes.
  uint64_t refresh();

  /// It changes when one of those buffers is edited in place, unless that is a BatchNorm's.
  uint64_t hash_of_marks() const;

  /// Collective. Gives every rank the values that `root` has. Unless the ranks' results of
  /// `refresh` were the same, it throws and names the buffer that differs.
  void broadcast(int root, bool same_shapes);

  /// The same, with a check that this changes no more than rounding, unless this rank `is_idle`.
  /// BatchNorm is left out, since its buffers differ only if the user has asked for that.
  void broadcast_and_check(int root, bool same_shapes, bool is_idle, LateChecks& checks);

  /// Remembers the values, to go back to.
  void remember();
  /// If `skipped`, a float on the device, is not zero, each module in which a buffer has turned NaN
  /// or infinite gets its remembered buffers back. Then it remembers the result. The host does not
  /// wait.
  void undo_non_finite(const at::Tensor& skipped);
  /// Later calls leave the values in a copy of this as they are.
  const Groups& remembered() const { return remembered_; }
  /// Gives all buffers those values again. Returns false if their sizes have changed since.
  bool go_back_to(const Groups& earlier);

 private:
  struct Buffer {
    int64_t module;
    std::string name;
    at::Tensor tensor;
  };

  Groups read_groups();

  Communicator& communicator_;
  Site site_;
  std::vector<ModelView::Entry> modules_;
  std::vector<std::shared_ptr<void>> kept_alive_;
  std::vector<Buffer> buffers_;
  Groups remembered_;
  /// For each module: whether it is a BatchNorm.
  std::vector<bool> is_norm_;
  int64_t comparisons_ = 0;
};

}  // namespace lockstep::detail
