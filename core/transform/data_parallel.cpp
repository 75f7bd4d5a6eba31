// The forward of `DataParallel`. backward/crossings.h has the maps that it is made of.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/crossings.h>
#include <lockstep/core/data_parallel.h>
#include <lockstep/core/model/forward_state.h>
#include <lockstep/core/tensors/generators.h>

namespace lockstep::detail {
namespace {

using Tensors = DataParallelBase::Tensors;
using Body = DataParallelBase::Body;
using Shape = std::vector<int64_t>;
/// The position and the shape of an input or an output.
using Place = std::pair<size_t, Shape>;

constexpr const char* kHowToDrawAlike =
    "Use LibTorch's own loader, give all ranks the same data and the same seeds, and draw no "
    "random "
    "numbers on one rank alone. Threads that draw from one generator have no fixed order of draws, "
    "so "
    "a dataset that augments needs a single worker, or a generator that it seeds for each sample.";

bool has_graph(const at::Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

// A BatchNorm1d without running statistics refuses a single row before lockstep sees the call.
int64_t fewest_rows_of(const ModelView& model) {
  const auto needs_two = [](const ModelView::Entry& entry) {
    return entry.layer->is_batch_norm() && entry.layer->type().ends_with("BatchNorm1dImpl") &&
           !entry.layer->find("running_mean").defined();
  };
  return std::ranges::any_of(model.layers(), needs_two) ? 2 : 1;
}

/// What a rank tells the others of some tensors.
struct Outline {
  explicit Outline(const Leaves& leaves) : numbers(leaves.numbers) {
    for (const at::Tensor& tensor : leaves.tensors) {
      shapes.push_back(tensor.sizes().vec());
      kinds.push_back(fmt::format("{}{}", c10::toString(tensor.scalar_type()),
                                  has_graph(tensor) ? " with a graph" : ""));
    }
  }
  explicit Outline(std::string_view message) {
    wire::unpack(message, shapes, kinds, numbers, flags);
  }

  std::string pack() const { return wire::pack(shapes, kinds, numbers, flags); }
  std::string describe() const {
    std::vector<std::string> all;
    for (size_t index = 0; index < shapes.size(); ++index)
      all.push_back(fmt::format("{} {}", shapes[index], kinds[index]));
    return fmt::format("({})", fmt::join(all, ", "));
  }
  bool has_numbers_of(const Outline& other) const {
    return std::ranges::equal(numbers, other.numbers, [](double one, double another) {
      return !(std::abs(one - another) > 1e-4 * std::abs(one));
    });
  }

  std::vector<Shape> shapes;
  std::vector<std::string> kinds;
  std::vector<double> numbers;
  /// For the outputs: whether the forward drew random numbers, whether it edited a buffer, and
  /// whether it edited each input.
  std::string flags;
};

}  // namespace

class SplitForward {
 public:
  explicit SplitForward(std::shared_ptr<Replica> replica) : replica_(std::move(replica)) {}

  Tensors run(const Leaves& inputs, const Body& body) {
    // In another one's forward, the rows have been split already.
    if (group_.size() == 1 || current_region()) return body(inputs.tensors).tensors;
    ++calls_;
    const int64_t rows = check_inputs(inputs);
    const bool splits = should_split(inputs, rows);
    Tensors own = inputs.tensors;
    for (at::Tensor& input : own) {
      if (splits && has_rows(input, rows)) {
        input = split_rows(coordinator_, input, {dim_of(input.dim()), rows});
      } else if (splits && has_graph(input)) {
        input = copy_to_rank(coordinator_, input);
      }
    }
    const std::vector<WriteMark> marks(own.begin(), own.end());
    const uint64_t buffers_before = replica_->buffers.hash_of_marks();

    auto [outputs, has_drawn] = run_body(body, own, rows, splits);
    Outline outline(outputs);
    outline.flags += static_cast<char>(has_drawn);
    outline.flags += static_cast<char>(replica_->buffers.hash_of_marks() != buffers_before);
    for (size_t index = 0; index < own.size(); ++index)
      outline.flags += static_cast<char>(marks[index] != WriteMark(own[index]));
    const std::vector<Outline> all = exchange(outline, "the outputs");
    const auto is_set_anywhere = [&](size_t flag) {
      return std::ranges::any_of(all, [&](const Outline& each) { return each.flags[flag] != 0; });
    };
    if (is_set_anywhere(0)) advance_seed_of_forward();
    check_outputs(all);
    // No reduction is going to compare the buffers after such a forward.
    if (is_set_anywhere(1) && std::ranges::none_of(outputs.tensors, has_graph)) compare_buffers();

    for (size_t index = 0; index < outputs.tensors.size(); ++index) {
      at::Tensor& output = outputs.tensors[index];
      output = splits ? combine(output, index, all, rows, inputs.tensors, body)
                      : take_from_first(coordinator_, output, Crossing::none, loss_check(index));
    }
    // The caller's tensor gets an edit in place, as it would in one process.
    for (size_t index = 0; index < own.size() && splits; ++index) {
      const at::Tensor& input = inputs.tensors[index];
      if (is_set_anywhere(2 + index) && has_rows(input, rows))
        input.copy_(join_rows(coordinator_, own[index], {dim_of(input.dim()), rows}));
    }
    return std::move(outputs.tensors);
  }

 private:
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

  std::vector<Outline> exchange(const Outline& own, std::string_view subject) const {
    replica_->late_checks.send();
    const Call call{.operation = fmt::format("{} of DataParallel{}", subject, replica_->suffix),
                    .site = replica_->site};
    const std::vector<std::string> messages = group_.communicator().gather(call, own.pack());
    return {messages.begin(), messages.end()};
  }

  /// Returns the size of the batch.
  int64_t check_inputs(const Leaves& inputs) const {
    for (size_t index = 0; index < inputs.tensors.size(); ++index) {
      const PlainOperators plain;
      // With the shape in the key, ranks whose shapes differ get the better message below.
      const at::Tensor& input = inputs.tensors[index];
      replica_->late_checks.expect_same(
          fmt::format("input {} {} of call {}", index, input.sizes(), calls_), input,
          [name = name_, index](int rank) {
            return fmt::format(
                "{} got another batch on rank {} than on rank 0: input {} differs. {}", name, rank,
                index, kHowToDrawAlike);
          });
    }
    const std::vector<Outline> all = exchange(Outline(inputs), "the inputs");
    for (size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank].shapes != all[0].shapes || all[rank].kinds != all[0].kinds) {
        refuse("got another batch on rank {} than on rank 0: {} against {}. {}", rank,
               all[rank].describe(), all[0].describe(), kHowToDrawAlike);
      }
      if (!all[rank].has_numbers_of(all[0]))
        refuse("got other numbers on rank {} than on rank 0. Pass the same arguments on all.",
               rank);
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
  bool should_split(const Leaves& inputs, int64_t rows) {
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

  /// Also returns whether the body has drawn random numbers.
  std::pair<Leaves, bool> run_body(const Body& body, const Tensors& inputs, int64_t rows,
                                   bool splits) const {
    const uint64_t seed = seed_of_next_forward(splits ? group_.rank() : 0);
    const Scope generators = borrow_generators(group_.device());
    RandomState::seed(group_.device(), seed);
    const RandomState seeded(group_.device());

    nn::detail::Draws& draws = nn::detail::current_draws();
    const Scope all_seeds = defer([&draws, seeds = draws.seeds] { draws.seeds = seeds; });
    if (splits && draws.seeds.defined() && draws.seeds.numel() == rows) {
      const auto [begin, size] = share_of(rows, group_.rank(), group_.size());
      draws.seeds = draws.seeds.narrow(0, begin, size);
    }
    const Scope uncached = without_autocast_cache();
    const Scope region = enter_region(splits ? split_region_ : whole_region_);
    Leaves outputs = body(inputs);
    return {std::move(outputs), seeded.has_advanced()};
  }

  void check_outputs(const std::vector<Outline>& all) const {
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

  void compare_buffers() const {
    if (replica_->options.broadcast_buffers) return;
    const PlainOperators plain;
    replica_->buffers.refresh();
    replica_->buffers.broadcast_and_check(0, /*same_shapes=*/false, /*is_idle=*/false,
                                          replica_->late_checks);
  }

  /// Makes one process's output from the ranks' own.
  at::Tensor combine(const at::Tensor& own, size_t index, const std::vector<Outline>& all,
                     int64_t rows, const Tensors& inputs, const Body& body) {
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
        "Return it with the batch in dimension {}, and reshape, squeeze or reduce it afterwards. "
        "If it "
        "is a mean or a sum over the rows, you can say so with the option scalars.",
        replica_->options.dim);
    if (!on_all_ranks([&](size_t) { return first; })) {
      refuse(
          "cannot join output {}, which is {} on rank 0 for {} rows, and {} on rank {} for {}. {}",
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
                                              "and has other values on rank {} "
                                              "than on rank 0. {}",
                                              name, index, first, rank, advice);
                                        });
    }
    replica_->late_checks.review(replica_->site);
    shared_outputs_.emplace(index, first);
    return take_from_first(coordinator_, own, Crossing::outward, loss_check(index));
  }

  // An output with several entries for each row can be joined only if those lie together, as after
  // `flatten(0, 1)` and not after `cat`. Then the first of two rows' entries do not depend on the
  // second row, which is tried once for each shape.
  bool keeps_rows_together(size_t index, Shape shape, const Cut& cut, const Tensors& inputs,
                           const Body& body) {
    shape[cut.dim] = 0;
    if (const auto known = tried_.find({index, shape}); known != tried_.end()) return known->second;
    const auto output_for = [&](int64_t second_row) {
      at::Tensor output;
      ForwardState(replica_->model, group_.device()).run([&] {
        const at::NoGradGuard no_grad;
        const Scope region = enter_region(whole_region_);
        const nn::RowSeeds no_seeds{at::Tensor()};
        replica_->model.root().train(false);
        Tensors two = inputs;
        for (at::Tensor& input : two) {
          if (!has_rows(input, cut.rows)) continue;
          const int64_t dim = dim_of(input.dim());
          input = at::cat({input.narrow(dim, 0, 1), input.narrow(dim, second_row, 1)}, dim);
        }
        const Tensors outputs = body(two).tensors;
        if (index < outputs.size()) output = outputs[index];
      });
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
  GradientCheck loss_check(size_t index) const {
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
};

DataParallelBase::DataParallelBase(const ProcessGroup& group, const ModelView& model,
                                   const DataParallelOptions& options, Site site)
    : DistributedDataParallel(group, model, options, /*sees_whole_batch=*/true, site),
      forward_(std::make_shared<SplitForward>(replica())) {
  if (group.size() > 1) protect_other_threads_draws();
}

Tensors DataParallelBase::run_on_rows(const Leaves& inputs, const Body& body) const {
  return forward_->run(inputs, body);
}

void LeafVisitor::script_value(c10::IValue& value) const {
  if (value.isTensor()) {
    at::Tensor tensor = value.toTensor();
    (*this)(tensor);
    value = std::move(tensor);
  } else if (value.isDouble() || value.isInt() || value.isBool()) {
    number(value.toScalar().toDouble());
  } else if (value.isTuple()) {
    std::vector<c10::IValue> elements = value.toTupleRef().elements().vec();
    for (c10::IValue& element : elements) script_value(element);
    value = c10::ivalue::Tuple::createNamed(std::move(elements), value.toTupleRef().type());
  } else if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (c10::IValue element : value.toListRef()) {
      script_value(element);
      list.push_back(std::move(element));
    }
    value = std::move(list);
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) {
      c10::IValue element = entry.value();
      script_value(element);
      entry.setValue(std::move(element));
    }
    value = dict;
  } else if (value.isObject()) {
    throw std::invalid_argument(
        "DataParallel cannot see the tensors in an object of a TorchScript class. Use a tuple, a "
        "list or a dict.");
  }
}

}  // namespace lockstep::detail
