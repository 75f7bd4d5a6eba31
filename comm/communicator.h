#pragma once

#include <deque>
#include <mutex>

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

class Communicator;

std::string_view name(Backend backend);

/// What a collective is for, beyond what the transport needs to know.
struct Purpose {
  /// Such as `the gradients from "fc.weight"`. The ranks must agree on it.
  std::string_view label = {};
  Site site = {};
  /// A few bytes for the other ranks, which travel with the call.
  std::string_view note = {};
};

/// A collective that has been posted.
struct Pending {
  std::shared_ptr<Communicator> communicator;
  Queue::Ticket ticket = 0;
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
  Communicator(Links links, Seconds timeout);
  ~Communicator();

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  c10::Device device() const { return device_; }
  Backend backend() const { return backend_; }
  bool inspects() const { return transport_->inspects(); }
  Channel& channel() { return channel_; }

  /// Installs a transport, and returns the one before it.
  std::unique_ptr<Transport> use(std::unique_ptr<Transport> transport, Backend backend,
                                 c10::Device device);

  /// Posts a collective. It runs when it is started or waited for. By then `notes`, unless it is
  /// null, has every rank's note.
  Pending post(const Collective& collective, const Purpose& purpose,
               std::shared_ptr<std::vector<std::string>> notes = nullptr);
  void run(const Collective& collective, const Purpose& purpose) {
    post(collective, purpose).wait();
  }

  /// Collective, blocking, between hosts. Every rank's payload.
  std::vector<std::string> gather(const Call& call, std::string_view payload = {});

  /// Collective. Zeros on this rank's device, in the memory that the transport likes best.
  at::Tensor allocate(int64_t elements, at::ScalarType dtype);

  void together(const std::function<void()>& work, Site site = {});

  /// For an error that every rank has found at this same point. It is printed once.
  template <class Exception>
  [[noreturn]] void throw_everywhere(const std::string& message) {
    failing_together_ = true;
    throw Shared<Exception>(message, rank() == 0);
  }

  /// Ends the group, once. Ranks that are done, or failing together, meet first. `trouble` says
  /// why this rank has to go without the others, if it does.
  void close(const std::optional<Report>& trouble = {}) noexcept;

  /// Whether the group has ended or failed, after which its device may not be waited for.
  bool over() const { return closed_ || channel_.alarm().raised(); }

  /// This rank's fair part of its host's cores.
  int cores = 1;
  /// The state that a higher layer keeps for each group.
  std::weak_ptr<void> attachment;

 private:
  friend struct Pending;

  struct OnDevice {
    Queue::Ticket sequence;
    Call call;
    std::function<bool()> finished;
  };

  void check(const Collective& collective, const Call& call) const;
  std::optional<Status> oldest_on_device();
  void shut_down();

  c10::Device device_ = c10::kCPU;
  Backend backend_ = Backend::automatic;
  bool failing_together_ = false;
  std::atomic<bool> closed_ = false;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::mutex on_device_mutex_;
  std::deque<OnDevice> on_device_;
  // The channel's threads use the members above, so it goes first.
  std::unique_ptr<Transport> transport_;
  Channel channel_;
};

}  // namespace lockstep::detail
