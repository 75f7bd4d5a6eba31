#pragma once

#include <lockstep/core/autograd/hooks.h>

namespace lockstep::detail {

/// The shape of the tensor at that edge. It is empty for a nested tensor.
std::vector<int64_t> shape_at(const torch::autograd::Edge& edge);

/// What a backward is going to run through.
///
/// A part of it is *inside* if it lies behind the outputs of a `DataParallel` that split its batch,
/// and not behind its inputs. There each rank has gradients of its own.
struct Graph {
  struct Leaf {
    at::Tensor tensor;
    bool is_inside;
  };

  explicit Graph(const torch::autograd::edge_list& roots);

  /// Whether the gradient at that edge is each rank's part of a sum. That is so if it is inside,
  /// and its tensor was made outside.
  bool is_partial(const torch::autograd::Edge& edge) const;
  /// Whether its tensor was made on this rank's rows of a split batch.
  static bool is_split(const torch::autograd::Edge& edge);

  /// Whether that node made an output of a `DataParallel`, and some of its gradient goes past it
  /// because forward has also used the tensor.
  bool bypasses(const torch::autograd::Node& node) const;

  /// While the result lives, the user's hooks and leaves get zeros in place of an undefined
  /// gradient.
  Scope fill_in_zeros() const;

  /// The parameters of attached models, and all other leaves.
  std::vector<Hooked> parameters;
  std::vector<Leaf> foreign_leaves;
  std::vector<std::vector<int64_t>> shapes_of_roots;
  /// Whether code of the user's runs in it, which may also start a backward of its own.
  bool runs_users_code = false;
  /// Whether it gets inside through the outputs, and whether by another way.
  bool has_inside = false;
  bool leaks = false;
  /// Whether it gets from inside to the outputs of another forward, by another way than the inputs.
  bool captures = false;
  /// Whether it `bypasses` a tensor that has a hook.
  bool bypasses_hook = false;

 private:
  /// A path is `in_forward` once it has passed a node that a forward on split rows has recorded.
  enum Side : uint8_t { outside, inside, in_forward };

  bool is_inside(const torch::autograd::Node* node) const;

  /// For each node: on which sides it has been reached.
  std::unordered_map<const torch::autograd::Node*, std::array<bool, 3>> reached_;
  std::vector<torch::autograd::Node*> watched_;
};

}  // namespace lockstep::detail
