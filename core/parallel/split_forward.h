#pragma once

#include <lockstep/core/backward/crossings.h>
#include <lockstep/core/data_parallel.h>
#include <lockstep/core/parallel/outline.h>

namespace lockstep::detail {

/// The forward of a `DataParallel`. backward/crossings.h has the maps that it is made of.
class SplitForward {
 public:
  using Tensors = DataParallelBase::Tensors;
  using Body = DataParallelBase::Body;

  explicit SplitForward(std::shared_ptr<Replica> replica) : replica_(std::move(replica)) {}

  /// `DataParallelBase::run_on_rows`.
  Tensors run(const Leaves& inputs, const Body& body, bool restores_members);

 private:
  /// The position and the shape of an input or an output.
  using Place = std::pair<size_t, Shape>;

  static constexpr const char* kHowToDrawAlike =
      "Use LibTorch's own loader, give all ranks the same data and the same seeds, and draw no "
      "random numbers on one rank alone. Threads that draw from one generator have no fixed order "
      "of draws, so a dataset that augments needs a single worker, or a generator that it seeds "
      "for each sample.";

  // These are in inputs.cpp.

  static int64_t fewest_rows_of(const ModelView& model);
  /// Returns the size of the batch.
  int64_t check_inputs(const Leaves& inputs) const;
  bool should_split(const Leaves& inputs, int64_t rows);
  Tensors split_inputs(Tensors inputs, int64_t rows) const;
  /// Gives the caller's tensor what forward has done to this rank's part of it in place.
  void pass_on_edit(const at::Tensor& input, const at::Tensor& own, size_t index,
                    int64_t rows) const;

  // These are in outputs.cpp.

  void check_outputs(const std::vector<Outline>& all) const;
  /// Makes one process's output from the ranks' own.
  at::Tensor combine(const at::Tensor& own, size_t index, const std::vector<Outline>& all,
                     int64_t rows, const Tensors& inputs, const Body& body);
  /// The outputs for some of the rows, from an extra forward that leaves no trace.
  Leaves try_rows(std::initializer_list<int64_t> chosen, int64_t rows, const Tensors& inputs,
                  const Body& body) const;
  /// One of them, for the first row and one other.
  at::Tensor try_two_rows(size_t index, int64_t second_row, int64_t rows, const Tensors& inputs,
                          const Body& body) const;
  void rule_out_coincidences(const Leaves& outputs, const std::vector<Outline>& all, int64_t rows,
                             const Tensors& inputs, const Body& body);
  void undo_squeeze(at::Tensor& own, size_t index, std::vector<Outline>& all, int64_t rows,
                    const Tensors& inputs, const Body& body);
  bool keeps_rows_together(size_t index, Shape shape, const Cut& cut, const Tensors& inputs,
                           const Body& body);
  GradientCheck loss_check(size_t index) const;

  /// Also returns whether the body has drawn random numbers.
  std::pair<Leaves, bool> run_body(const Body& body, const Tensors& inputs, int64_t rows,
                                   bool splits) const;
  void compare_buffers() const;
  std::vector<Outline> exchange(const Outline& own, std::string_view subject) const;

  /// The dimension of the rows in a tensor with so many. It is negative if there is none.
  int64_t dim_of(int64_t dims) const {
    const int64_t dim = replica_->options.dim;
    return dim < 0 ? dim + dims : dim < dims ? dim : -1;
  }
  int64_t rows_of(at::IntArrayRef shape) const {
    const int64_t dim = dim_of(std::ssize(shape));
    return dim < 0 ? 0 : shape[dim];
  }
  bool has_rows(const at::Tensor& tensor, int64_t rows) const {
    return rows_of(tensor.sizes()) == rows;
  }

  template <class... Values>
  [[noreturn]] void refuse(fmt::format_string<Values...> text, Values&&... values) const {
    group_.communicator().throw_everywhere<std::invalid_argument>(
        name_ + " " + fmt::format(text, std::forward<Values>(values)...));
  }

  std::shared_ptr<const Region> make_region(bool is_split) const {
    return std::make_shared<Region>(Region{group_, is_split, replica_->options.sync_batch_norm});
  }

  std::shared_ptr<Replica> replica_;
  const ProcessGroup& group_ = replica_->group;
  const Coordinator coordinator_ = BackwardCoordinator::of(group_);
  const std::string name_ = describe({.operation = "DataParallel", .site = replica_->site});
  const std::shared_ptr<const Region> split_region_ = make_region(true);
  const std::shared_ptr<const Region> whole_region_ = make_region(false);
  const int64_t fewest_rows_ = fewest_rows_of(replica_->model);
  int64_t calls_ = 0;
  /// The inputs and the outputs that have been the same for all rows.
  std::set<Place> shared_inputs_;
  std::set<Place> shared_outputs_;
  /// The results of `keeps_rows_together`, by the output's shape without rows.
  std::map<Place, bool> tried_;
  /// The outputs that `rule_out_coincidences` has passed.
  std::set<std::vector<Shape>> no_coincidences_;
  /// What `undo_squeeze` has found out, by the output's shape for one row.
  std::map<Place, Shape> shapes_for_two_rows_;
};

}  // namespace lockstep::detail
