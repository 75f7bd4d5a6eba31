#pragma once

#include <lockstep/lockstep.h>

// A random training program, as data. Every rank draws the same one.
namespace lockstep::test::programs {

enum class Precision : uint8_t { fp64, fp32, bf16_weights, bf16_autocast, fp16_scaled };

/// What a block does besides its two linear layers.
enum class BlockKind : uint8_t {
  plain,
  returns_its_input,
  side_loss_first,
  side_loss_last,
  returns_a_view,
  edits_its_input,
  takes_a_derivative,
  tied_to_the_first,
  dropout,
  batch_norm,
  updates_a_buffer,
  reassigns_a_buffer,
  expanded_buffer,
  sparse_buffer,
  complex_weight,
  integer_weight,
  kCount
};

/// How the model calls a block.
enum class Way : uint8_t { directly, recomputed, reentrant, kCount };

/// What a program does when a backward has thrown.
enum class Recovery : uint8_t { retry, go_on, kCount };

/// What a loop on `DataParallel` makes of the outputs of the whole batch.
enum class Loss : uint8_t { sum, mean, pairs, worst_row, through_a_critic, kCount };

struct MicroBatch {
  int64_t rows = 0;
  int seed = 0;
  std::vector<std::pair<int, Way>> path;
  /// Adds a loss on the derivative with respect to the input.
  bool double_backward = false;
  bool has_nan = false;
  bool input_requires_grad = true;
  Loss loss = Loss::sum;
  /// Backward throws once, after this many blocks of the path.
  std::optional<size_t> throws_after;
  Recovery recovery = Recovery::retry;
};

/// Each rank's micro-batches. With `DataParallel` they are the same, and are whole.
using Batch = std::vector<std::vector<MicroBatch>>;

struct ZeroGrad {
  enum class Route : uint8_t { optimizer, base_class, module, data, none, kCount };
  Route route = Route::optimizer;
  bool set_to_none = true;
};

enum class GradientEdit : uint8_t {
  none,
  scale,
  scale_through_data,
  replace,
  drop,
  clip,
  add_the_one_before,
  kCount
};

/// What a program does between two steps.
enum class Action : uint8_t {
  none,
  clamp,
  scale_through_data,
  set_data,
  transpose_memory,
  flatten_weights,
  share_storage,
  fill,
  torch_save_and_load,
  toggle_frozen,
  add_param_group,
  resume,
  attach_again,
  edit_on_one_rank,
  kCount
};

struct Step {
  ZeroGrad zero_grad;
  /// Local backwards that a `zero_grad` then throws away.
  std::optional<std::pair<Batch, ZeroGrad>> abandoned;
  Batch batch;
  /// Each rank perturbs the weights for its backwards, and then puts them back.
  bool perturbs = false;
  GradientEdit gradient_edit = GradientEdit::none;
  bool takes_step = true;
  Action action = Action::none;
  /// Picks the parameter that the edit and the action concern.
  size_t target = 0;
};

struct Program {
  bool data_parallel = false;
  /// With `DataParallel`: whether micro-batches accumulate without `no_sync`.
  bool syncs_every_backward = false;
  /// Whether the head's weight has a hook, which clamps if each backward is reduced.
  bool hooks_a_weight = false;
  Sharding sharding = Sharding::none;
  int64_t bucket_bytes = 0;
  std::optional<bool> broadcast_buffers;
  int64_t check_replicas_every = 500;
  bool stock_optimizer = false;
  bool adamw = false;
  bool clips = false;
  Precision precision = Precision::fp32;
  bool autocast_in_backward = false;
  bool samples_first = false;
  bool exact_form = false;
  bool checkpoints_activations = false;
  bool sync_batch_norm = false;
  std::vector<BlockKind> blocks;
  std::vector<Step> steps;

  bool shares_buffers() const { return broadcast_buffers.value_or(true); }
  bool is_sharded() const { return sharding != Sharding::none; }
  bool has(BlockKind kind) const { return std::ranges::count(blocks, kind) > 0; }
  bool does(Action action) const { return std::ranges::count(steps, action, &Step::action) > 0; }
};

/// Call it inside a rapidcheck property.
Program draw_program(int ranks, c10::Device device);

std::string describe(const Program& program);

}  // namespace lockstep::test::programs
