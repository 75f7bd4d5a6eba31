// The limits here keep a program meaningful in one process, or stand in docs/sharding.md.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fmt/std.h>
#include <rapidcheck.h>

#include "core/programs/program.h"

namespace lockstep::test::programs {
namespace {

using Route = ZeroGrad::Route;

template <class T>
T below(T end) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(0, end));
}

template <class Enum>
Enum any() {
  return static_cast<Enum>(below(static_cast<int>(Enum::kCount)));
}

/// A failing program shrinks towards false.
bool one_in(int cases) { return below(cases) == cases - 1; }

class Drawer {
 public:
  Drawer(int ranks, c10::Device device) : ranks_(ranks), device_(device) {}

  Program draw() {
    draw_options();
    for (int count = 1 + below(3); count > 0; --count) program_.blocks.push_back(block());
    program_.sync_batch_norm =
        program_.data_parallel ||
        (program_.has(BlockKind::batch_norm) && !program_.has(BlockKind::dropout) && one_in(2));
    aligned_ = program_.sharding == Sharding::full || program_.sync_batch_norm || one_in(3);
    for (int count = 2 + below(3); count > 0; --count) program_.steps.push_back(step());
    return program_;
  }

 private:
  bool is_16_bit() const { return program_.precision >= Precision::bf16_weights; }
  bool is_scaled() const { return program_.precision == Precision::fp16_scaled; }

  void draw_options() {
    program_.data_parallel = one_in(3);
    program_.syncs_every_backward = program_.data_parallel && one_in(2);
    program_.hooks_a_weight = one_in(3);
    program_.sharding = static_cast<Sharding>(below(3));
    program_.bucket_bytes = 1 + below(1500);
    if (one_in(2)) program_.broadcast_buffers = one_in(2);
    program_.check_replicas_every = one_in(3) ? 1 : 500;
    program_.stock_optimizer = !program_.is_sharded() && one_in(2);
    program_.adamw = one_in(3);
    program_.clips = one_in(4);
    program_.precision = static_cast<Precision>(one_in(3) ? 2 + below(3) : below(2));
    program_.autocast_in_backward = one_in(3);
    program_.samples_first = one_in(4);
    program_.exact_form = !program_.data_parallel && one_in(2);
    program_.checkpoints_activations = one_in(2);
  }

  BlockKind block() const {
    const auto kind = any<BlockKind>();
    // LibTorch's AdamW squares complex numbers, where Python's and lockstep's take pairs of reals.
    const bool unsuited =
        (kind == BlockKind::complex_weight && (program_.adamw || is_16_bit())) ||
        (kind == BlockKind::sparse_buffer && (!device_.is_cpu() || is_16_bit())) ||
        (kind == BlockKind::dropout && program_.data_parallel);
    return unsuited ? BlockKind::batch_norm : kind;
  }

  MicroBatch micro_batch(bool may_throw) const {
    MicroBatch micro{.double_backward = one_in(6)};
    for (int count = 1 + below(4); count > 0; --count) {
      const int index = below(static_cast<int>(program_.blocks.size()));
      Way way = one_in(2) ? any<Way>() : Way::directly;
      const bool may_reenter =
          program_.blocks[index] == BlockKind::plain && !micro.double_backward && !is_16_bit();
      if (way == Way::reentrant && !may_reenter) way = Way::recomputed;
      micro.path.emplace_back(index, way);
    }
    if (may_throw && !micro.double_backward && one_in(6)) {
      micro.throws_after = below(micro.path.size() + 1);
      micro.recovery = any<Recovery>();
    }
    if (program_.data_parallel) micro.loss = any<Loss>();
    // Rounding to 16 bits could change which row is the worst.
    if (micro.loss == Loss::worst_row && is_16_bit()) micro.loss = Loss::pairs;
    const auto needs_graph = [&](const auto& stop) {
      return stop.second == Way::reentrant ||
             program_.blocks[stop.first] == BlockKind::takes_a_derivative;
    };
    micro.input_requires_grad = micro.double_backward || micro.throws_after ||
                                std::ranges::any_of(micro.path, needs_graph) || one_in(2);
    return micro;
  }

  // LibTorch's derivative of an in-place edit of an empty view has no graph. A second derivative
  // would then skip collectives on that rank alone, and the job would stop with that message.
  bool may_be_empty(const MicroBatch& micro) const {
    const bool has_collectives = program_.sync_batch_norm || program_.sharding == Sharding::full;
    return !(has_collectives && micro.double_backward && program_.has(BlockKind::returns_a_view));
  }

  Batch batch() const {
    Batch all(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      // A synchronised backward has to throw on all ranks or on none.
      for (int left = below(3); left >= 0 && (rank == 0 || !aligned_); --left) {
        all[rank].push_back(micro_batch(/*may_throw=*/aligned_ || left > 0));
      }
      if (aligned_) all[rank] = all[0];
      for (MicroBatch& micro : all[rank]) {
        micro.rows = one_in(6) && may_be_empty(micro) ? 0 : 2 + below(3);
        if (program_.data_parallel) micro.rows = 1 + below(7);
        micro.seed = below(1000);
      }
      if (program_.data_parallel) return Batch(ranks_, all[0]);
    }
    // Whose buffers are broadcast must not depend on whether the last backward is repeated.
    if (all[0].back().throws_after) {
      for (MicroBatch& micro : all[0]) micro.rows = 2;
    }
    // Without a count, the gradients of a failed backward would have nothing to be divided by.
    if (count_of(all) == 0) {
      for (auto& micros : all) {
        for (MicroBatch& micro : micros) micro.throws_after.reset();
      }
    }
    return all;
  }

  static int64_t count_of(const Batch& all) {
    int64_t count = 0;
    for (const auto& micros : all) {
      for (const MicroBatch& micro : micros) {
        if (!micro.throws_after || micro.recovery == Recovery::retry) count += micro.rows;
      }
    }
    return count;
  }

  ZeroGrad zero_grad(bool ends_accumulation) const {
    ZeroGrad result{any<Route>(), !one_in(2)};
    const bool must_zero = ends_accumulation || must_zero_ || (program_.is_sharded() && !one_in(4));
    if (result.route == Route::none && must_zero) result = {};
    if (result.route == Route::none) return result;
    // With sharding, other routes see only the gradients of an open accumulation. And which
    // parameters those are, and so get zeros, depends on the rank.
    const bool keeps_zeros = !result.set_to_none || result.route >= Route::data;
    if (program_.is_sharded() && result.route != Route::optimizer && keeps_zeros) {
      result = {Route::module, true};
    }
    return result;
  }

  void add_nan(Step& step) {
    // With `DataParallel`, only the first rank's list is used.
    std::vector<MicroBatch>& micros = step.batch[program_.data_parallel ? 0 : below(ranks_)];
    MicroBatch& micro =
        program_.syncs_every_backward ? micros[below(micros.size())] : micros.back();
    if (micro.rows == 0 || micro.throws_after) return;
    micro.has_nan = must_zero_ = true;
    step.gradient_edit = GradientEdit::none;
    step.takes_step = true;
  }

  Action action() const {
    const auto action = one_in(2) ? any<Action>() : Action::none;
    // A new model does not share the storage that the old one did.
    if (action == Action::resume && program_.does(Action::share_storage)) return Action::none;
    if (action == Action::edit_on_one_rank && (ranks_ == 1 || !one_in(3))) return Action::none;
    if (action == Action::add_param_group && program_.does(action)) return Action::none;
    return action;
  }

  Step step() {
    Step step{.zero_grad = zero_grad(false)};
    if (one_in(6)) {
      step.zero_grad = {};
      step.abandoned.emplace(batch(), zero_grad(true));
      // Zeros that only some ranks keep would make their optimizers differ, unless they step alike.
      if (!aligned_) step.abandoned->second = {step.abandoned->second.route, true};
      if (!aligned_ && step.abandoned->second.route == Route::data) step.abandoned->second = {};
    }
    step.batch = batch();
    step.perturbs = !program_.is_sharded() && !program_.sync_batch_norm && one_in(8);
    if (one_in(program_.is_sharded() ? 10 : 3)) step.gradient_edit = any<GradientEdit>();
    if (program_.is_sharded() && step.gradient_edit != GradientEdit::none) {
      step.gradient_edit = one_in(3) ? GradientEdit::replace : GradientEdit::drop;
    }
    // With sharding, it is the step that reduces what a failed backward has left.
    const bool must_reduce = program_.is_sharded() && step.batch[0].back().throws_after;
    step.takes_step = must_reduce || is_scaled() || !one_in(8);
    // Clipping and unscaling change `.grad`, and what they leave there is not specified.
    must_zero_ = program_.clips || is_scaled();
    if (must_zero_ && step.gradient_edit == GradientEdit::add_the_one_before) {
      step.gradient_edit = GradientEdit::none;
    }
    if (one_in(6)) add_nan(step);
    step.action = action();
    step.target = below(size_t{100});
    return step;
  }

  int ranks_;
  c10::Device device_;
  Program program_;
  /// All ranks run the same blocks in the same order.
  bool aligned_ = false;
  bool must_zero_ = false;
};

std::string describe_batch(const Batch& batch) {
  std::string text;
  for (size_t rank = 0; rank < batch.size(); ++rank) {
    for (const MicroBatch& micro : batch[rank]) {
      text += fmt::format("    rank {}: {} rows through", rank, micro.rows);
      for (const auto& [index, way] : micro.path) {
        text += fmt::format(" {}/{}", index, fmt::underlying(way));
      }
      if (micro.double_backward) text += ", double backward";
      text += fmt::format(", loss {}", fmt::underlying(micro.loss));
      if (micro.input_requires_grad) text += ", input with a gradient";
      if (micro.has_nan) text += ", NaN";
      if (micro.throws_after) {
        text += fmt::format(", throws after {}, recovery {}", *micro.throws_after,
                            fmt::underlying(micro.recovery));
      }
      text += "\n";
    }
  }
  return text;
}

std::string describe_zero_grad(const ZeroGrad& zero) {
  return fmt::format("  zero_grad({}) by route {}\n", zero.set_to_none,
                     fmt::underlying(zero.route));
}

}  // namespace

Program draw_program(int ranks, c10::Device device) { return Drawer(ranks, device).draw(); }

std::string describe(const Program& program) {
  std::string text = fmt::format(
      "DataParallel {}, syncs every backward {}, hook {}, sharding {}, buckets {}, "
      "broadcast_buffers {}, check every {}, stock {}, adamw {}, clips {}, precision {}, autocast "
      "in backward {}, samples first {}, exact {}, checkpoints {}, SyncBN {}, blocks",
      program.data_parallel, program.syncs_every_backward, program.hooks_a_weight,
      fmt::underlying(program.sharding), program.bucket_bytes, program.broadcast_buffers,
      program.check_replicas_every, program.stock_optimizer, program.adamw, program.clips,
      fmt::underlying(program.precision), program.autocast_in_backward, program.samples_first,
      program.exact_form, program.checkpoints_activations, program.sync_batch_norm);
  for (const BlockKind kind : program.blocks) text += fmt::format(" {}", fmt::underlying(kind));
  text += "\n";
  for (const Step& step : program.steps) {
    text += describe_zero_grad(step.zero_grad);
    if (step.abandoned) {
      text += describe_batch(step.abandoned->first) + describe_zero_grad(step.abandoned->second);
    }
    text += describe_batch(step.batch);
    text += fmt::format("  perturbs {}, gradient edit {}, steps {}, action {}, target {}\n",
                        step.perturbs, fmt::underlying(step.gradient_edit), step.takes_step,
                        fmt::underlying(step.action), step.target);
  }
  return text;
}

}  // namespace lockstep::test::programs
