// Makes one process's outputs from those of the ranks.
#include <lockstep/core/model/forward_state.h>
#include <lockstep/core/parallel/split_forward.h>

namespace lockstep::detail {

void SplitForward::check_outputs(const std::vector<Outline>& all) const {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].kinds != all[0].kinds) {
      refuse("returned {} on rank {} but {} on rank 0. Return the same outputs for any rows.",
             all[rank].describe(), rank, all[0].describe());
    }
    if (!all[rank].has_numbers_of(all[0])) {
      refuse(
          "returned a number that differs between the ranks, since each has its own rows. "
          "Return a tensor with a value for each row.");
    }
  }
}

at::Tensor SplitForward::combine(const at::Tensor& own, size_t index,
                                 const std::vector<Outline>& all, int64_t rows,
                                 const Tensors& inputs, const Body& body) {
  const auto rows_of_rank = [&](size_t rank) { return share_of(rows, rank, group_.size()).size; };
  const auto on_all_ranks = [&](const std::function<Shape(size_t)>& expected) {
    return std::ranges::all_of(std::views::iota(size_t{0}, all.size()), [&](size_t rank) {
      return all[rank].shapes[index] == expected(rank);
    });
  };
  const Shape& first = all[0].shapes[index];
  const Cut cut{dim_of(std::ssize(first)), rows, rows_of(first) / rows_of_rank(0)};
  // A parameter, or an output that was shared before, may have the size of a share by chance.
  const bool is_shared =
      find_parameter(own) != nullptr ||
      (shared_outputs_.contains({index, first}) && on_all_ranks([&](size_t) { return first; }));
  const bool grows_with_rows =
      !is_shared && cut.length_of_row > 0 && on_all_ranks([&](size_t rank) {
        Shape shape = first;
        shape[cut.dim] = cut.of(rank, group_.size()).size;
        return shape;
      });
  if (grows_with_rows &&
      (cut.length_of_row == 1 || keeps_rows_together(index, first, cut, inputs, body)))
    return join_rows(coordinator_, own, cut, loss_check(index));

  const std::string advice = fmt::format(
      "Return it with the batch in dimension {}, and reshape, squeeze or reduce it afterwards. If "
      "it is a mean or a sum over the rows, you can say so with the option scalars.",
      replica_->options.dim);
  if (!on_all_ranks([&](size_t) { return first; })) {
    refuse("cannot join output {}, which is {} on rank 0 for {} rows, and {} on rank {} for {}. {}",
           index, first, rows_of_rank(0), all.back().shapes[index], all.size() - 1,
           rows_of_rank(all.size() - 1), advice);
  }
  if (const Scalars scalars = replica_->options.scalars;
      first.empty() && !is_shared && scalars != Scalars::same) {
    const double part =
        static_cast<double>(rows_of_rank(group_.rank())) / static_cast<double>(rows);
    const at::Tensor term = scalars == Scalars::sum ? own : own * part;
    return sum_of_ranks(coordinator_, term, loss_check(index));
  }
  {
    const PlainOperators plain;
    replica_->late_checks.expect_same(fmt::format("output {} of call {}", index, calls_), own,
                                      [=, name = name_](int rank) {
                                        return fmt::format(
                                            "{} cannot join output {}, which is {} for any rows, "
                                            "and has other values on rank {} than on rank 0. {}",
                                            name, index, first, rank, advice);
                                      });
  }
  replica_->late_checks.review(replica_->site);
  shared_outputs_.emplace(index, first);
  return take_from_first(coordinator_, own, Crossing::outward, loss_check(index));
}

at::Tensor SplitForward::try_two_rows(size_t index, int64_t second_row, int64_t rows,
                                      const Tensors& inputs, const Body& body) const {
  at::Tensor output;
  ForwardState(replica_->model, group_.device()).run([&] {
    const at::NoGradGuard no_grad;
    const Scope region = enter_region(whole_region_);
    const nn::RowSeeds no_seeds{at::Tensor()};
    replica_->model.root().train(false);
    Tensors two = inputs;
    for (at::Tensor& input : two) {
      if (!has_rows(input, rows)) continue;
      const int64_t dim = dim_of(input.dim());
      input = at::cat({input.narrow(dim, 0, 1), input.narrow(dim, second_row, 1)}, dim);
    }
    const Tensors outputs = body(two).tensors;
    if (index < outputs.size()) output = outputs[index];
  });
  return output;
}

// On a rank with a single row, `squeeze()` also drops the dimension of the rows. The shape for two
// rows shows that. It is rank 0's, unless every rank has only one.
void SplitForward::undo_squeeze(at::Tensor& own, size_t index, std::vector<Outline>& all,
                                int64_t rows, const Tensors& inputs, const Body& body) {
  const int ranks = group_.size();
  if (rows >= 2 * ranks) return;
  Shape shape = all[0].shapes[index];
  if (rows == ranks) {
    const bool is_declared = shape.empty() && replica_->options.scalars != Scalars::same;
    if (rows_of(shape) == 1 || is_declared || find_parameter(own) != nullptr) return;
    const auto [known, is_new] = shapes_for_two_rows_.try_emplace({index, shape});
    const at::Tensor two = is_new ? try_two_rows(index, 1, rows, inputs, body) : at::Tensor();
    if (two.defined()) known->second = two.sizes().vec();
    shape = known->second;
  }
  if (rows_of(shape) != 2) return;
  const int64_t dim = dim_of(std::ssize(shape));
  shape.erase(shape.begin() + dim);
  for (int64_t rank = rows - ranks; rank < ranks; ++rank) {
    Shape& its = all[rank].shapes[index];
    if (its != shape) continue;
    its.insert(its.begin() + dim, 1);
    if (rank == group_.rank()) own = own.unsqueeze(dim);
  }
}

// An output with several entries for each row can be joined only if those lie together, as after
// `flatten(0, 1)` and not after `cat`. Then the first of two rows' entries do not depend on the
// second row, which is tried once for each shape.
bool SplitForward::keeps_rows_together(size_t index, Shape shape, const Cut& cut,
                                       const Tensors& inputs, const Body& body) {
  shape[cut.dim] = 0;
  if (const auto known = tried_.find({index, shape}); known != tried_.end()) return known->second;
  const auto output_for = [&](int64_t second_row) {
    const at::Tensor output = try_two_rows(index, second_row, cut.rows, inputs, body);
    return output.defined() ? as_real(output).to(at::kFloat).nan_to_num(0, 0, 0) : output;
  };
  const at::Tensor one = output_for(1);
  const at::Tensor other = output_for(0);
  const bool does = one.defined() && one.dim() > cut.dim &&
                    one.size(cut.dim) == 2 * cut.length_of_row &&
                    ((one - other).narrow(cut.dim, 0, cut.length_of_row).norm() <=
                     0.01 * (one - other).norm() + 1e-6 * one.norm())
                        .item<bool>();
  return tried_[{index, shape}] = group_.all(does, replica_->site);
}

// Each rank takes its rows of this gradient, and relies on the others having the same.
GradientCheck SplitForward::loss_check(size_t index) const {
  return [weak = std::weak_ptr(replica_), name = name_, index, call = calls_,
          backwards = std::make_shared<int>()](const at::Tensor& gradient) {
    const auto replica = weak.lock();
    if (!replica) {
      throw std::invalid_argument(name + " has ended. Keep it alive until backward is over.");
    }
    const PlainOperators plain;
    replica->late_checks.expect_same(
        fmt::format("gradient {} of output {} of call {}", (*backwards)++, index, call), gradient,
        [name](int rank) {
          return fmt::format(
              "rank {} computed another loss than rank 0 from the outputs of the {}. Their "
              "targets differ, or something else that the loss depends on. {}",
              rank, name, kHowToDrawAlike);
        });
  };
}

}  // namespace lockstep::detail
