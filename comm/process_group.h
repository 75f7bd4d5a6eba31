#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/comm/site.h>
#include <lockstep/comm/to_device.h>
#include <lockstep/export.h>

namespace lockstep {

/// Undoes something when its last copy is destroyed.
using Scope = std::shared_ptr<void>;

namespace detail {

class Communicator;
struct PendingWork;

/// A scope that calls `undo` when it ends. It is not null, so null can mean that nothing was done.
template <class Undo>
[[nodiscard]] Scope defer(Undo undo) {
  static char not_null = 0;
  return {&not_null, [undo = std::move(undo)](void*) mutable { undo(); }};
}

}  // namespace detail

enum class Backend {
  automatic,  ///< nccl where there are GPUs, shm on one host, otherwise mpi
  nccl,       ///< GPU tensors
  mpi,        ///< CPU tensors on any number of hosts
  shm,        ///< CPU tensors on one host
};

enum class Reduce { sum, min, max };

/// A collective that is under way. Its tensors must be left alone until `wait` has returned.
class [[nodiscard]] LOCKSTEP_API Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<detail::PendingWork> pending) : pending_(std::move(pending)) {}

  /// On a GPU it makes the current stream wait, and does not synchronise the host with the device.
  void wait();

 private:
  std::shared_ptr<detail::PendingWork> pending_;
};

/// The ranks of a job. Copies refer to the same group, which ends with the last of them.
///
/// Every rank must call the same collectives in the same order, from one thread at a time. If they
/// do not, or one is late or dead, the call throws std::runtime_error on every rank that is left.
/// A forked child is no rank, and a collective there throws std::logic_error.
class LOCKSTEP_API ProcessGroup {
 public:
  explicit ProcessGroup(std::shared_ptr<detail::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  int rank() const;
  int size() const;
  /// This rank's GPU, always with an index, or the CPU.
  c10::Device device() const;
  Backend backend() const;

  /// A batch with every tensor on `device()`: a tensor, a torch::data::Example, or any nesting of
  /// vectors, maps, pairs, tuples and optionals of these. Not collective.
  template <class Batch>
  Batch to_device(Batch batch) const {
    detail::for_each_tensor(batch, [this](at::Tensor& tensor) {
      if (tensor.defined()) tensor = tensor.to(device(), /*non_blocking=*/device().is_cuda());
    });
    return batch;
  }

  /// Seeds LibTorch's generators with a seed that differs from rank to rank, and returns that
  /// seed. Rank 0 gets `seed` itself. Not collective.
  uint64_t seed_per_rank(uint64_t seed) const;

  /// Gives a thread of your own this rank's GPU and thread count. Not collective.
  void bind_thread() const;

  /// While the result lives, the other ranks wait for this one without a timeout, as long as its
  /// process answers. After each timeout it logs `what` it is doing, such as "reading train.bin".
  /// Not collective.
  [[nodiscard]] Scope slow_section(std::string what = "work", Site = Site::current()) const;

  // Collectives on tensors, which must be on `device()`. No gradient flows through them, and they
  // throw where one would be lost.

  /// In place.
  void all_reduce(const at::Tensor& tensor, Reduce op = Reduce::sum, Site = Site::current()) const;
  /// In place.
  void broadcast(const at::Tensor& tensor, int from = 0, Site = Site::current()) const;
  /// `input` has size() times the elements of `output`, which gets this rank's slice of the result.
  void reduce_scatter(const at::Tensor& output, const at::Tensor& input, Reduce op = Reduce::sum,
                      Site = Site::current()) const;
  /// `output` has size() times the elements of `input`, and gets every rank's in rank order.
  void all_gather(const at::Tensor& output, const at::Tensor& input, Site = Site::current()) const;
  /// Every rank's tensor. They may differ in their first dimension.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor, Site = Site::current()) const;

  Work all_reduce_async(const at::Tensor& tensor, Reduce op = Reduce::sum,
                        Site = Site::current()) const;
  Work broadcast_async(const at::Tensor& tensor, int from = 0, Site = Site::current()) const;
  Work reduce_scatter_async(const at::Tensor& output, const at::Tensor& input,
                            Reduce op = Reduce::sum, Site = Site::current()) const;
  Work all_gather_async(const at::Tensor& output, const at::Tensor& input,
                        Site = Site::current()) const;

  // Collectives between the hosts' memories. They never touch a device.

  void barrier(Site = Site::current()) const;
  Work barrier_async(Site = Site::current()) const;
  bool any(bool flag, Site = Site::current()) const;
  bool all(bool flag, Site = Site::current()) const;
  /// Every rank's bytes, of any length.
  std::vector<std::string> all_gather(std::string_view bytes, Site = Site::current()) const;

  /// The result has the same bits on every rank, so they can all decide by it.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  auto reduce(Number value, Reduce op = Reduce::sum, Site site = Site::current()) const {
    using Wide = std::conditional_t<std::is_integral_v<Number>, int64_t, double>;
    return reduce_number(static_cast<Wide>(value), op, site);
  }

  /// Runs `work`, which must call no collective. If it throws on any rank, this throws that error
  /// on all of them, and `report` prints it once.
  void together(const std::function<void()>& work, Site = Site::current()) const;

  /// Runs `work`, such as saving a file, on rank 0 alone. The others wait for it without a timeout,
  /// and its error is thrown on all ranks.
  void on_rank_zero(const std::function<void()>& work, Site = Site::current()) const;

  /// For lockstep's own use.
  detail::Communicator& communicator() const { return *communicator_; }

 private:
  int64_t reduce_number(int64_t value, Reduce op, Site site) const;
  double reduce_number(double value, Reduce op, Site site) const;

  std::shared_ptr<detail::Communicator> communicator_;
};

struct GroupOptions {
  Backend backend = Backend::automatic;
  /// How long a collective waits for a rank. The default is LOCKSTEP_TIMEOUT_S, or else 600 s.
  std::optional<std::chrono::duration<double>> timeout;
  /// Whether rank 0 prints each rank's host, device, threads and backend to stderr.
  bool print_table = true;
  /// Whether lockstep sets the terminate handler, malloc's thresholds, LibTorch's thread count and
  /// the CPU affinity. A host that has its own, such as Python, turns it off. See docs/process.md.
  bool configure_process = true;
  /// Whether `cuda:0` is this rank's own GPU. That reorders CUDA_VISIBLE_DEVICES, so CUDA must not
  /// have started yet.
  bool own_gpu_first = false;
};

/// One line each for lockstep, LibTorch, MPI and NCCL.
LOCKSTEP_API std::string versions();

/// Collective. Joins the job that the launcher started, or makes one of a single rank. It binds the
/// calling thread to this rank's GPU, gives all ranks rank 0's default generators, and by default
/// sizes LibTorch's thread pool. Call it before any CUDA.
LOCKSTEP_API ProcessGroup init_process_group(const GroupOptions& options = {});

/// The same, for options that come from a file. `configure` runs as in `ProcessGroup::together`.
LOCKSTEP_API ProcessGroup init_process_group(const std::function<GroupOptions()>& configure);

}  // namespace lockstep
