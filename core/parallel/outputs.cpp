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

Leaves SplitForward::try_rows(std::initializer_list<int64_t> chosen, int64_t rows,
                              const Tensors& inputs, const Body& body) const {
  Leaves outputs;
  ForwardState(replica_->model, group_.device()).run([&] {
    const at::NoGradGuard no_grad;
    const Scope region = enter_region(whole_region_);
    const nn::RowSeeds no_seeds{at::Tensor()};
    replica_->model.root().train(false);
    Tensors some = inputs;
    for (at::Tensor& input : some) {
      if (!has_rows(input, rows)) continue;
      Tensors parts;
      for (const int64_t row : chosen) parts.push_back(input.narrow(dim_of(input.dim()), row, 1));
      input = at::cat(parts, dim_of(input.dim()));
    }
    outputs = body(some);
  });
  return outputs;
}

at::Tensor SplitForward::try_two_rows(size_t index, int64_t second_row, int64_t rows,
                                      const Tensors& inputs, const Body& body) const {
  const Tensors outputs = try_rows({0, second_row}, rows, inputs, body).tensors;
  return index < outputs.size() ? outputs[index] : at::Tensor();
}

// Where all shares have one size, a list or a second dimension of that size may be the one that
// counts the rows, as in an LSTM's state or a matrix of all pairs. Another number of rows shows
// that.
void SplitForward::rule_out_coincidences(const Leaves& outputs, const std::vector<Outline>& all,
                                         int64_t rows, const Tensors& inputs, const Body& body) {
  const int64_t share = rows / group_.size();
  const std::vector<Shape>& shapes = all[0].shapes;
  const auto is_doubtful = [&](const Shape& shape) {
    return rows_of(shape) == share && std::ranges::count(shape, share) > 1;
  };
  const bool has_doubtful_list = std::ranges::count(outputs.lengths_of_lists, share) > 0;
  if (rows % group_.size() != 0 || no_coincidences_.contains(shapes) ||
      !(has_doubtful_list || std::ranges::any_of(shapes, is_doubtful))) {
    return;
  }
  const int64_t tried_rows = share == 2 ? 3 : 2;
  Leaves tried;
  try {
    tried =
        share == 2 ? try_rows({0, 1, 2}, rows, inputs, body) : try_rows({0, 1}, rows, inputs, body);
  } catch (const std::exception&) {
    // A model that carries a state for each row may take no other number of them.
    no_coincidences_.insert(shapes);
    return;
  }
  // In eval mode, a model may return other things altogether.
  const bool is_alike = tried.lengths_of_lists.size() == outputs.lengths_of_lists.size();
  for (size_t index = 0; is_alike && index < tried.lengths_of_lists.size(); ++index) {
    if (outputs.lengths_of_lists[index] != share || tried.lengths_of_lists[index] != tried_rows)
      continue;
    refuse(
        "returned a list with an entry for each row, which it cannot join. Stack the entries, or "
        "use DistributedDataParallel.");
  }
  for (size_t index = 0; tried.tensors.size() == shapes.size() && index < shapes.size(); ++index) {
    const Shape& shape = shapes[index];
    const at::IntArrayRef found = tried.tensors[index].sizes();
    if (!is_doubtful(shape) || found.size() != shape.size()) continue;
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      if (dim == dim_of(std::ssize(shape)) || shape[dim] != share || found[dim] != tried_rows)
        continue;
      refuse(
          "cannot join output {}, which is {} for {} rows, and {} for {}. Return it with the batch "
          "in dimension {} alone, and transpose it or compare its rows afterwards.",
          index, shape, share, found, tried_rows, replica_->options.dim);
    }
  }
  no_coincidences_.insert(shapes);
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
