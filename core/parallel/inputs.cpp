// Compares the ranks' batches, and takes this rank's rows.
#include <lockstep/core/parallel/split_forward.h>

namespace lockstep::detail {

// A BatchNorm1d without running statistics refuses a single row before lockstep sees the call.
int64_t SplitForward::fewest_rows_of(const ModelView& model) {
  const auto needs_two = [](const ModelView::Entry& entry) {
    return entry.layer->is_batch_norm() && entry.layer->type().ends_with("BatchNorm1dImpl") &&
           !entry.layer->find("running_mean").defined();
  };
  return std::ranges::any_of(model.layers(), needs_two) ? 2 : 1;
}

int64_t SplitForward::check_inputs(const Leaves& inputs) const {
  for (size_t index = 0; index < inputs.tensors.size(); ++index) {
    const PlainOperators plain;
    // With the shape in the key, ranks whose shapes differ get the better message below.
    const at::Tensor& input = inputs.tensors[index];
    replica_->late_checks.expect_same(
        fmt::format("input {} {} of call {}", index, input.sizes(), calls_), input,
        [name = name_, index](int rank) {
          return fmt::format("{} got another batch on rank {} than on rank 0: input {} differs. {}",
                             name, rank, index, kHowToDrawAlike);
        });
  }
  const std::vector<Outline> all = exchange(Outline(inputs), "the inputs");
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].shapes != all[0].shapes || all[rank].kinds != all[0].kinds) {
      refuse("got another batch on rank {} than on rank 0: {} against {}. {}", rank,
             all[rank].describe(), all[0].describe(), kHowToDrawAlike);
    }
    if (!all[rank].has_numbers_of(all[0]))
      refuse("got other numbers on rank {} than on rank 0. Pass the same arguments on all.", rank);
  }
  for (const Shape& shape : all[0].shapes) {
    if (dim_of(std::ssize(shape)) >= 0) return rows_of(shape);
  }
  refuse("got {}, and so no tensor with a dimension {} to split. Pass the batch as an argument.",
         all[0].describe(), replica_->options.dim);
}

// Computing a batch whole is always right. That is done if it is small, since few models accept
// zero rows. It is also done if a short batch has come to have the size of a tensor that all rows
// share.
bool SplitForward::should_split(const Leaves& inputs, int64_t rows) {
  bool is_clear = true;
  for (size_t index = 0; index < inputs.tensors.size(); ++index) {
    const Place place{index, inputs.tensors[index].sizes().vec()};
    if (has_rows(inputs.tensors[index], rows)) {
      is_clear &= !shared_inputs_.contains(place);
    } else {
      shared_inputs_.insert(place);
    }
  }
  if (!is_clear || rows < fewest_rows_ * group_.size()) return false;
  if (std::ranges::count(inputs.lengths_of_lists, rows) == 0) return true;
  group_.communicator().warn_once(
      "lists", name_ +
                   " got a list with an entry for each row, which it cannot split. So every "
                   "rank computes that batch whole. Pass a tensor in its place.");
  return false;
}

SplitForward::Tensors SplitForward::split_inputs(Tensors inputs, int64_t rows) const {
  for (at::Tensor& input : inputs) {
    if (has_rows(input, rows)) {
      input = split_rows(coordinator_, input, {dim_of(input.dim()), rows});
    } else if (has_graph(input)) {
      input = copy_to_rank(coordinator_, input);
    }
  }
  return inputs;
}

void SplitForward::pass_on_edit(const at::Tensor& input, const at::Tensor& own, size_t index,
                                int64_t rows) const {
  if (has_rows(input, rows)) {
    input.copy_(join_rows(coordinator_, own, {dim_of(input.dim()), rows}));
    return;
  }
  if (!own.is_same(input))
    input.copy_(take_from_first(coordinator_, own, Crossing::outward, nullptr));
  const PlainOperators plain;
  replica_->late_checks.expect_same(
      fmt::format("edit {} of call {}", index, calls_), own, [name = name_, index](int rank) {
        return fmt::format(
            "the forward of {} has edited input {}, which all rows share, differently on rank {} "
            "than on rank 0. Return a tensor with a value for each row, and make the edit "
            "afterwards.",
            name, index, rank);
      });
  replica_->late_checks.review(replica_->site);
}

}  // namespace lockstep::detail
