#pragma once

// The arguments of lockstep's kernels. A kernel is a set of independent tasks, each of which works
// on neighbouring channels side by side: in a CPU's vector, or in some threads of a GPU's warp.
#include <cstdint>
#include <variant>

#ifdef __CUDACC__
#define LOCKSTEP_KERNEL __device__ __forceinline__
#define LOCKSTEP_UNROLL _Pragma("unroll")
#else
#define LOCKSTEP_KERNEL inline __attribute__((always_inline))
#define LOCKSTEP_UNROLL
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

/// The channels that a task has at once on a GPU.
inline constexpr int kGpuChannels = 32;

/// Each problem also has `arrays`, which holds nothing but Arrays, so that they can be listed.
struct Problem {
  /// The channels of one GPU thread, which it loads at once. Rows must be aligned to that.
  static constexpr int kPerThread = 4;
  /// Whether a GPU gets a kernel for each type of `delta`. Otherwise each load asks.
  static constexpr bool kIsTyped = false;

  int64_t tasks = 0;
};

/// A task takes `rows_per_task` rows.
struct RowProblem : Problem {
  int64_t rows = 0;
  int64_t rows_per_task = 0;
  int channels = 0;
};

/// A task takes only `channels_per_task` of its rows' channels.
struct TileProblem : RowProblem {
  int channels_per_task = 0;
};

struct NormProblem : RowProblem {
  /// `keep` has one number for so many rows, and is multiplied by `keep_scale`.
  int64_t rows_per_sample = 1;
  float keep_scale = 1;
  int64_t gate_stride = 0;
  float eps = 0;
  /// Whether the mean is subtracted, which RMSNorm does not.
  bool centres = true;
};

/// sum = x + keep · branch;  normed = (norm(sum) · weight + bias) · silu(gate)
struct NormForward : NormProblem {
  static constexpr const char* kTitle = "add_norm";
  struct {
    Array x, branch, keep, weight, bias, gate;
    Array sum, normed;
    Array statistics;  // [rows, 2]: the mean and 1 / deviation
  } arrays;
};

struct NormBackward : NormProblem {
  static constexpr const char* kTitle = "add_norm's backward";
  struct {
    Array sum, keep, weight, bias, gate, statistics, d_sum, d_normed;
    Array d_x, d_branch, d_gate;
    Array d_parameters;  // [tasks, 2, channels]: parts of the weight's and the bias's gradients
  } arrays;
};

/// A depthwise 3 × 3 convolution over rows that are pixels.
struct ConvProblem : TileProblem {
  int height = 0;
  int width = 0;
  int64_t x_stride = 0;
};

/// y = silu(conv(x) + bias). The transposed convolution has no activation.
struct ConvForward : ConvProblem {
  static constexpr const char* kTitle = "conv_silu";
  bool is_transposed = false;
  struct {
    Array x, weight, bias, y;
  } arrays;
};

/// Gives the gradient before the activation, from which the transposed convolution makes x's.
struct ConvBackward : ConvProblem {
  static constexpr const char* kTitle = "conv_silu's backward";
  struct {
    Array x, weight, bias, d_y, d_conv;
    Array d_parameters;  // [runs of rows, 10 · channels]: parts of the weight's and the bias's
  } arrays;
};

/// y = gelu(x + bias). With `d_y`, `y` gets the gradient of x instead.
struct BiasGelu : TileProblem {
  static constexpr const char* kTitle = "bias_gelu";
  struct {
    Array x, bias, d_y, y;
    Array d_bias;  // [runs of rows, channels]: parts of the bias's gradient
  } arrays;
};

/// y = silu(gate) · up. With `d_y` it gives their gradients instead.
struct Swiglu : RowProblem {
  static constexpr const char* kTitle = "swiglu";
  struct {
    Array gate, up, y, d_y, d_gate, d_up;
  } arrays;
};

/// Turns channel i and channel i + channels / 2 of each row, which is a head, by an angle.
struct Rope : RowProblem {
  static constexpr const char* kTitle = "rope";
  int64_t heads = 0;
  int64_t positions = 0;
  float direction = 1;
  struct {
    Array x, cos, sin, y;
  } arrays;
};

/// The scan saves its state once in so many steps, and backward recomputes those in between.
inline constexpr int kSegment = 16;
inline constexpr int kRoutes = 4;

/// With L pixels, E channels and a state of N. A task takes one chunk of one route of one sample.
struct ScanProblem : Problem {
  int batch = 0;
  int height = 0;
  int width = 0;
  int channels = 0;
  int states = 0;
  int segments = 0;

  int segments_per_chunk = 0;
  int chunks = 0;
  int channels_per_task = 0;
  /// The number of such runs of channels.
  int runs = 0;
  /// With all four routes at once, `y` and `d_u` are added to atomically, and start at zero. With
  /// one at a time, the first route sets them.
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

/// The recurrence is linear, so chunks can be scanned side by side. Each is first summarised from a
/// state of zero, the states are carried across the chunks, and then each is scanned in earnest.
/// Backward does the same from the other end.
enum class Stage { summarize, forward, summarize_backward, backward };

/// A state of 1 is the usual case, and backward waits for fewer loads without its loop over states.
template <Stage kStage, bool kHasOneState = false>
struct Scan : ScanProblem {
  static constexpr const char* kTitle =
      kStage <= Stage::forward ? "cross_scan" : "cross_scan's backward";
  /// Backward has no registers left for a second channel.
  static constexpr int kPerThread = kStage == Stage::backward ? 1 : 2;
  static constexpr bool kIsTyped = true;
};

/// A task takes one state of one run of channels, through all chunks.
struct ScanCarry : ScanProblem {
  static constexpr const char* kTitle = "cross_scan's carry";
  static constexpr int kPerThread = 1;
  bool is_backward = false;
};

using AnyProblem = std::variant<NormForward, NormBackward, ConvForward, ConvBackward, BiasGelu,
                                Swiglu, Rope, ScanCarry, Scan<Stage::summarize>,
                                Scan<Stage::forward>, Scan<Stage::summarize_backward>,
                                Scan<Stage::backward>, Scan<Stage::backward, true>>;

void run_on_cpu(const AnyProblem& problem, int64_t task);

/// Runs all tasks, on the current stream of the current GPU.
void run_on_gpu(const AnyProblem& problem);

}  // namespace lockstep::models::kernels
