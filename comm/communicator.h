#pragma once

#include <mutex>
#include <set>

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/control/deferred_checks.h>
#include <lockstep/comm/control/device_queue.h>
#include <lockstep/comm/control/fork.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

class Communicator;

std::string_view name(Backend backend);

/// What a collective is for, beyond what the transport needs to know.
struct CallInfo {
  /// Such as `the gradients from "fc.weight"`. The ranks must agree on it.
  std::string_view label = {};
  Site site = {};
  /// A few bytes for the other ranks, which travel with the call.
  std::string_view note = {};
};

/// A collective that has been posted.
struct PendingWork {
  std::shared_ptr<Communicator> communicator;
  TaskQueue::Ticket ticket = 0;
  std::function<void()> join;

  /// Has the background thread run it, and those before it.
  void start() const;
  void wait();
  /// Whether the host's part is over. On the CPU, that is all of it.
  bool done() const;
};

/// One rank's end of a process group: the control channel, and a transport for tensors.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(Connections connections, Seconds timeout);
  ~Communicator();

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  c10::Device device() const { return device_; }
  Backend backend() const { return backend_; }
  bool detects_non_finite() const { return transport_->detects_non_finite(); }
  ControlChannel& channel() { return channel_; }
  DeferredChecks& deferred_checks() { return deferred_checks_; }

  /// Installs a transport, and returns the one before it.
  std::unique_ptr<Transport> use(std::unique_ptr<Transport> transport, Backend backend,
                                 c10::Device device);

  /// Posts a collective. It runs when it is started or waited for. By then `notes`, unless it is
  /// null, has every rank's note.
  PendingWork post(const Collective& collective, const CallInfo& info,
                   std::shared_ptr<std::vector<std::string>> notes = nullptr);
  void run(const Collective& collective, const CallInfo& info) { post(collective, info).wait(); }

  /// Collective and blocking, in host memory. Returns every rank's payload. Throws on every rank if
  /// one of the `deferred_checks` fails.
  std::vector<std::string> gather(const Call& call, std::string_view payload = {});

  /// Collective. Zeros on this rank's device, in the memory that the transport moves fastest.
  at::Tensor allocate(int64_t elements, at::ScalarType dtype);
  std::vector<at::Tensor> mirrors_of(const at::Tensor& tensor) const {
    return transport_->mirrors_of(tensor);
  }

  void together(const std::function<void()>& work, Site site = {});

  /// `ControlChannel::give_up`. Afterwards only the collectives between the hosts' memories are
  /// sure to work.
  std::exception_ptr give_up(const std::exception& error);

  /// Not collective. Rank 0 prints the group's first warning on each topic.
  void warn_once(const std::string& topic, std::string_view text);

  /// For an error that every rank has found at this same point. It is printed once.
  template <class Exception>
  [[noreturn]] void throw_everywhere(const std::string& message) {
    failing_together_ = true;
    throw Shared<Exception>(message, rank() == 0);
  }

  /// Ends the group, once. Ranks that are done, or failing together, meet first. `trouble` says
  /// why this rank has to go without the others, if it does.
  void close(const std::optional<FailureReport>& trouble = {}) noexcept;

  /// Whether the group has ended or failed, after which its device may not be waited for.
  bool over() const { return closed_ || channel_.alarm().raised() || channel_.abandoned(); }

  /// Whether this is a forked child's copy. That is `over`, and is never destroyed.
  bool is_inherited() const { return in_child_.has_run(); }
  /// Throws std::logic_error if it is.
  void refuse_in_child(const Call& call) const;

  /// This rank's fair part of its host's cores.
  int cores = 1;
  /// The state that a higher layer keeps for each group.
  std::weak_ptr<void> attachment;
  /// How many models have been attached to this group. It tells their collectives apart.
  int64_t models_attached = 0;
  /// Rank 0's seed, if joining the job has given it to ranks that had other ones.
  std::optional<uint64_t> seed_from_joining;

 private:
  friend struct PendingWork;

  void check(const Collective& collective, const Call& call) const;
  void free_device(uint64_t sequence, const std::function<void()>& meet);
  /// Until it has finished the collectives before that one.
  void wait_for_device(uint64_t sequence);
  void shut_down();
  void leave_to_parent();

  c10::Device device_ = c10::kCPU;
  Backend backend_ = Backend::automatic;
  bool failing_together_ = false;
  /// `give_up` has dropped collectives, so the transport is of no more use.
  bool lost_transport_ = false;
  std::atomic<bool> closed_ = false;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  DeferredChecks deferred_checks_;
  std::mutex warned_mutex_;
  std::set<std::string> warned_;
  DeviceQueue on_device_;
  // The channel's threads use the members above, so it is destroyed first.
  std::unique_ptr<Transport> transport_;
  ControlChannel channel_;
  std::shared_ptr<Communicator> kept_in_child_;
  InForkedChild in_child_{[this] { leave_to_parent(); }};
};

}  // namespace lockstep::detail
