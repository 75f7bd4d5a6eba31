#pragma once

// The arguments of lockstep's kernels. Their arithmetic is in formulas.inl, and the folders cpu/
// and gpu/ each walk the data in the way that suits that processor.
#include <cstdint>
#include <variant>

#ifdef __CUDACC__
#define LOCKSTEP_KERNEL __device__ __forceinline__
#define LOCKSTEP_UNROLL _Pragma("unroll")
#define LOCKSTEP_KEEP_LOOP _Pragma("unroll 1")
#else
#define LOCKSTEP_KERNEL inline __attribute__((always_inline))
#define LOCKSTEP_UNROLL
#define LOCKSTEP_KEEP_LOOP
#endif

namespace lockstep::models::kernels {

enum class Type : uint8_t { fp32, bf16, fp16 };

/// The memory of a tensor. It is null for one that is absent.
struct Array {
  void* data = nullptr;
  int64_t bytes = 0;
  Type type = Type::fp32;
  bool is_written = false;
};

/// The most channels that a GPU's thread loads at once. Rows must be aligned to that.
inline constexpr int kPack = 4;
inline constexpr int kWarp = 32;
/// The threads that a multiprocessor holds at once, if each has 128 registers.
inline constexpr int kResidentThreads = 512;

constexpr int64_t divide_up(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

/// Each problem also has `arrays`, which holds nothing but Arrays, so that they can be listed.
struct Problem {
  /// Tasks are independent. A CPU gives each to one thread, and a GPU to many.
  int64_t tasks = 0;
};

/// A task takes `rows_per_task` rows.
struct RowProblem : Problem {
  int64_t rows = 0;
  int64_t rows_per_task = 0;
  int channels = 0;
};

/// A GPU keeps a norm's row in the registers of one block, which limits its width.
inline constexpr int kWidestGpuNorm = 4096;

/// The threads that share a norm's row on a GPU, if each takes so many packs of channels. They are
/// a part of a warp, or a block of whole warps.
constexpr int threads_per_row(int64_t channels, int packs) {
  const int64_t needed = divide_up(channels, packs * kPack);
  int threads = 1;
  while (threads < needed) threads += threads < kWarp ? threads : kWarp;
  return threads;
}
inline constexpr int kNormForwardPacks = 4;
/// Backward also holds the sums for the parameters' gradients.
inline constexpr int kNormBackwardPacks = 2;

struct NormProblem : RowProblem {
  /// `keep` has one number for so many rows, and is multiplied by `keep_scale`.
  int64_t rows_per_sample = 1;
  float keep_scale = 1;
  int64_t gate_stride = 0;
  float eps = 0;
  /// Whether the mean is subtracted, which RMSNorm does not.
  bool centres = true;
  /// For a GPU: the type of x and the sum, and that of the branch, the gate and the result.
  Type stream_type = Type::fp32;
  Type branch_type = Type::fp32;
};

/// sum = x + keep · branch;  normed = (norm(sum) · weight + bias) · silu(gate)
struct NormForward : NormProblem {
  struct {
    Array x, branch, keep, weight, bias, gate;
    Array sum, normed;
    Array statistics;  // [rows, 2]: the mean and 1 / deviation
  } arrays;
};

struct NormBackward : NormProblem {
  struct {
    Array sum, keep, weight, bias, gate, statistics, d_sum, d_normed;
    Array d_x, d_branch, d_gate;
    // [tasks, 2, channels]: parts of the weight's and the bias's gradients, unless they are frozen
    Array d_parameters;
  } arrays;
};

/// On a GPU, a convolution's task goes down a strip of the maps that is so many pixels wide.
inline constexpr int kStrip = 4;

/// A depthwise 3 × 3 convolution. Its rows are pixels on a CPU, and the maps' rows on a GPU.
struct ConvProblem : RowProblem {
  int height = 0;
  int width = 0;
  int64_t x_stride = 0;
};

/// y = silu(conv(x) + bias). The transposed convolution has no activation.
struct ConvForward : ConvProblem {
  bool is_transposed = false;
  struct {
    Array x, weight, bias, y;
  } arrays;
};

/// Gives the gradient before the activation, from which the transposed convolution makes x's.
struct ConvBackward : ConvProblem {
  struct {
    Array x, weight, bias, d_y, d_conv;
    Array d_parameters;  // [tasks, 10 · channels]: parts of the weight's and the bias's
  } arrays;
};

/// y = gelu(x + bias). With `d_y`, `y` gets the gradient of x instead.
struct BiasGelu : RowProblem {
  struct {
    Array x, bias, d_y, y;
    Array d_bias;  // [tasks, channels]: parts of the bias's gradient
  } arrays;
};

/// y = silu(gate) · up. With `d_y` it gives their gradients instead.
struct Swiglu : RowProblem {
  struct {
    Array gate, up, y, d_y, d_gate, d_up;
  } arrays;
};

/// Turns channel i and channel i + channels / 2 of each row, which is a head, by an angle.
struct Rope : RowProblem {
  int64_t heads = 0;
  int64_t positions = 0;
  float direction = 1;
  struct {
    Array x, cos, sin, y;
  } arrays;
};

/// values = exp(logits - shift) · scale. All but `values` are fp32, and that may be `logits`
/// itself.
struct ShiftedExp : RowProblem {
  struct {
    Array logits;
    Array shift, scale;  // [rows]
    Array values;
    Array sums;  // [rows], before the scale
  } arrays;
};

/// y = x · scale where an element is kept, and otherwise zero. Without `x` that is 1.
struct Dropout : RowProblem {
  uint64_t number = 0;
  /// So many of 2³¹ are dropped.
  uint32_t dropped = 0;
  float scale = 1;
  struct {
    Array seeds;  // [rows, 2]: the halves of an int64
    Array x, y;
  } arrays;
};

/// Adds up the parts of a sum that the tasks of another problem have left. All are fp32.
struct ColumnSums : Problem {
  /// Those of a CPU's task.
  static constexpr int kColumns = 1024;
  int rows = 0;
  int64_t columns = 0;
  struct {
    Array parts, sums;
  } arrays;
};

inline constexpr int kRoutes = 4;
/// The scan saves its state once in so many steps, and backward recomputes those in between.
inline constexpr int kSegment = 16;
/// A GPU's thread keeps a whole segment of a single state in its registers, so that is shorter.
inline constexpr int kShortSegment = 8;
/// The states that fit in a GPU's shared memory.
inline constexpr int kMostGpuStates = 16;

/// The recurrence is linear, so a GPU can scan chunks of a route side by side. Each is first
/// summarised from a state of zero, the states are carried across the chunks, and then each is
/// scanned in earnest. Backward does the same from the other end. A CPU takes a route whole.
enum class Stage { summarize, carry, forward, summarize_backward, carry_backward, backward };

/// With L pixels, E channels and a state of N. A task takes a run of the channels of one route of
/// one sample.
///
/// A scan that is not crossed has any number of groups in place of the four routes. Each goes by
/// rows, and has a `u` and a `y` of its own, in the layout of `delta`.
struct Scan : Problem {
  Stage stage = Stage::forward;
  int batch = 0;
  int height = 0;
  int width = 0;
  int channels = 0;
  int states = 0;
  int segments = 0;
  bool is_crossed = true;
  /// The 4 in the shapes below.
  int groups = kRoutes;
  bool has_softplus = true;

  int segments_per_chunk = 0;
  int chunks = 0;
  int channels_per_task = 0;
  /// The number of such runs of channels.
  int runs = 0;
  /// The routes of this launch. A GPU adds each atomically to `y` or `d_u`, which start at zero. A
  /// CPU takes one at a time, and the first sets them.
  int first_route = 0;
  int routes = 0;

  /// The strides of B and of C. Samples follow one another, as pixels do.
  int64_t route_stride = 0;
  int pixel_stride = 0;
  /// Whether `A` holds the logarithms of −A.
  bool has_logs = false;

  // Those without a note are fp32.
  struct {
    Array u;      // [batch, L, E], of any type
    Array delta;  // [4, batch, L, E], of that type
    Array A;      // [N, 4, E]
    Array B, C;   // [4, batch, L, N]
    Array D;      // [4, E]
    Array bias;   // [4, E]
    Array saved;  // [4, batch, segments - 1, N, E]: the state after each segment but the last
    Array ends;   // [4, batch, chunks, N + 1, E]: a chunk's state or its gradient, and its Σ d
    Array y;      // [batch, L, E]

    Array d_y;           // [batch, L, E]
    Array d_u;           // [batch, L, E]
    Array d_delta;       // as delta
    Array d_states;      // [runs, 4, batch, L, 2N]: parts of B's and C's gradients
    Array d_parameters;  // [batch, chunks, N + 2, 4, E]: parts of A's, D's and the bias's
  } arrays;
};

using AnyProblem = std::variant<NormForward, NormBackward, ConvForward, ConvBackward, BiasGelu,
                                Swiglu, Rope, ShiftedExp, Dropout, ColumnSums, Scan>;

void run_on_cpu(const AnyProblem& problem, int64_t task);

/// Runs all tasks, on the current stream of the current GPU.
void run_on_gpu(const AnyProblem& problem);

/// Those of the current GPU.
int multiprocessors();

}  // namespace lockstep::models::kernels
