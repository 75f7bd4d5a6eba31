#include "communicator.h"

#include <thread>

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/comm/reduce.h>

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;

std::string operation(const Collective& collective) {
  switch (collective.kind) {
    case Kind::all_reduce:
      return std::string("all_reduce(").append(name(collective.op)).append(")");
    case Kind::reduce_scatter:
      return std::string("reduce_scatter(").append(name(collective.op)).append(")");
    case Kind::broadcast:
      return fmt::format("broadcast(from {})", collective.root);
    case Kind::all_gather:
      break;
  }
  return "all_gather";
}

Call call_of(const Collective& collective, const CallInfo& info) {
  Call call{.operation = operation(collective),
            .dtype = c10::toString(collective.input.scalar_type()),
            .elements = collective.input.numel(),
            .site = info.site,
            .expects_one_site = collective.kind == Kind::all_reduce && info.label.empty()};
  if (!info.label.empty()) call.operation = fmt::format("{}: {}", info.label, call.operation);
  return call;
}

}  // namespace

std::string_view name(Backend backend) {
  constexpr std::array kNames{"auto", "nccl", "mpi", "shm"};
  return kNames.at(static_cast<size_t>(backend));
}

void PendingWork::start() const {
  communicator->refuse_in_child({.operation = "the start of a collective"});
  if (communicator->transport_->may_run_in_background()) {
    communicator->channel_.queue().start(ticket);
  }
}

void PendingWork::wait() {
  communicator->refuse_in_child({.operation = "the wait for a collective"});
  communicator->channel_.queue().wait(ticket);
  // It may be one that was dropped, and has no result.
  if (join && !communicator->lost_transport_) std::exchange(join, {})();
}

bool PendingWork::done() const {
  return !communicator->is_inherited() && communicator->channel_.queue().done(ticket);
}

Communicator::Communicator(Connections connections, Seconds timeout)
    : on_device_([this](const Call& call, const std::exception& error) {
        channel_.watchdog().fail({.summary = describe(call) + " failed: " + message_of(error)},
                                 true);
      }),
      channel_(std::move(connections), timeout, std::bind_front(&Communicator::free_device, this)) {
  close_at_exit(*this);
}

Communicator::~Communicator() {
  std::optional<FailureReport> trouble;
  if (std::uncaught_exceptions() > exceptions_at_start_ && !failing_together_) {
    trouble = FailureReport{.summary = "an exception has ended this rank, and with it the job."};
  }
  close(trouble);
  forget_at_exit(*this);
}

// The destructors would wait for threads that the child lacks, and would end the parent's NCCL
// communicator. So the child's copy owns itself.
void Communicator::leave_to_parent() {
  closed_ = true;
  kept_in_child_ = weak_from_this().lock();
}

void Communicator::refuse_in_child(const Call& call) const {
  if (!is_inherited()) return;
  throw std::logic_error(describe(call) +
                         " was called in a forked child, which is no rank. Call collectives only "
                         "in the process that joined the job.");
}

std::unique_ptr<Transport> Communicator::use(std::unique_ptr<Transport> transport, Backend backend,
                                             c10::Device device) {
  backend_ = backend;
  device_ = device;
  channel_.watchdog().set_device(
      {.unfinished = [this] { return on_device_.oldest(); },
       .abort = [transport = transport.get()] { transport ? transport->abort() : void(); }});
  return std::exchange(transport_, std::move(transport));
}

void Communicator::check(const Collective& collective, const Call& call) const {
  const auto refuse = [&](const std::string& fault) {
    throw std::invalid_argument(describe(call) + ": " + fault);
  };
  const auto& [kind, input, output, op, root, non_finite] = collective;
  for (const at::Tensor* tensor : {&input, &output}) {
    if (tensor->device() == device_) continue;
    refuse(
        fmt::format("the tensor is on {}, but this rank's device is {}. Move it with "
                    "group.to_device, or use group.reduce for a plain number.",
                    tensor->device().str(), device_.str()));
  }
  if (input.scalar_type() != output.scalar_type()) refuse("input and output differ in dtype.");
  const bool reduces = kind == Kind::all_reduce || kind == Kind::reduce_scatter;
  if (reduces && !can_reduce(input.scalar_type())) {
    refuse("only Float, Double, BFloat16, Half, Long, Int and Byte can be reduced. Convert it.");
  }
  const int64_t part = (kind == Kind::all_gather ? input : output).numel();
  const bool sliced = kind == Kind::reduce_scatter || kind == Kind::all_gather;
  if (sliced && collective.whole().numel() != part * size()) {
    refuse(fmt::format("the larger tensor has {} elements, but {} ranks of {} each make {}.",
                       collective.whole().numel(), size(), part, part * size()));
  }
  if (root < 0 || root >= size()) refuse(fmt::format("the ranks go from 0 to {}.", size() - 1));
}

PendingWork Communicator::post(const Collective& collective, const CallInfo& info,
                               std::shared_ptr<std::vector<std::string>> notes) {
  Call call = call_of(collective, info);
  refuse_in_child(call);
  check(collective, call);
  if (lost_transport_)
    throw std::logic_error(describe(call) + " was called after the job had failed.");
  failing_together_ = false;
  Transfer transfer = collective.input.numel() > 0 ? transport_->prepare(collective) : Transfer{};
  auto action = [run = std::move(transfer.run),
                 notes = std::move(notes)](const ControlChannel::Payloads& payloads) {
    std::vector<std::string_view> transport_notes(payloads.size());
    for (size_t rank = 0; rank < payloads.size(); ++rank) {
      std::string_view note;
      wire::unpack(payloads[rank], transport_notes[rank], note);
      if (notes) notes->emplace_back(note);
    }
    if (run) run(transport_notes);
  };
  PendingWork pending{.communicator = shared_from_this(),
                      .ticket = channel_.post(call, wire::pack(transfer.note, info.note),
                                              std::move(action), std::move(transfer.stage)),
                      .join = std::move(transfer.join)};
  if (transfer.launch) {
    // A launch can block until the other ranks have come, so the watchdog has to be timing it by
    // then.
    pending.start();
    transfer.launch();
  }
  if (transfer.finished) {
    on_device_.push({pending.ticket, std::move(call), std::move(transfer.finished)});
  }
  return pending;
}

std::vector<std::string> Communicator::gather(const Call& call, std::string_view payload) {
  refuse_in_child(call);
  failing_together_ = false;
  std::vector<std::string> payloads = channel_.gather(call, deferred_checks_.append_to(payload));
  if (const auto error = deferred_checks_.take_from(payloads)) {
    throw_everywhere<std::runtime_error>(*error);
  }
  return payloads;
}

void Communicator::warn_once(const std::string& topic, std::string_view text) {
  if (is_inherited()) return;
  const std::scoped_lock lock(warned_mutex_);
  if (rank() == 0 && warned_.insert(topic).second) print_lines("warning: " + std::string(text));
}

at::Tensor Communicator::allocate(int64_t elements, at::ScalarType dtype) {
  refuse_in_child({.operation = "the allocation of a bucket"});
  const at::Tensor preferred = transport_->allocate(elements, dtype);
  return preferred.defined() ? preferred
                             : at::zeros({elements}, at::TensorOptions(dtype).device(device_));
}

void Communicator::together(const std::function<void()>& work, Site site) {
  const Call call{.operation = "together", .site = site};
  refuse_in_child(call);
  std::string outcome;
  try {
    work();
  } catch (const std::exception& error) {
    channel_.alarm().check();
    outcome = wire::pack(is_bad_input(error), message_of(error));
  }
  const auto outcomes = gather(call, outcome);
  const auto failure = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (failure == outcomes.end()) return;

  bool bad_input = false;
  std::string message;
  wire::unpack(*failure, bad_input, message);
  if (std::ranges::count(outcomes, *failure) < size()) {
    message = from_rank(static_cast<int>(failure - outcomes.begin()), message);
  }
  if (bad_input) throw_everywhere<std::invalid_argument>(message);
  throw_everywhere<std::runtime_error>(message);
}

std::exception_ptr Communicator::give_up(const std::exception& error) {
  refuse_in_child({.operation = "the meeting after an error"});
  std::exception_ptr of_another_rank = channel_.give_up(message_of(error), is_bad_input(error));
  lost_transport_ = channel_.abandoned();
  return of_another_rank;
}

// A GPU would wait for ever in a collective that some rank never launches, so NCCL is aborted. The
// collectives before that one finish first on all ranks, since they may still be writing weights.
void Communicator::free_device(uint64_t sequence, const std::function<void()>& meet) {
  if (device_.is_cpu()) return;
  wait_for_device(sequence);
  meet();
  on_device_.stop();
  channel_.watchdog().set_device({});
  transport_->abort();
}

void Communicator::wait_for_device(uint64_t sequence) {
  for (auto oldest = on_device_.oldest(); oldest && oldest->sequence < sequence;
       oldest = on_device_.oldest()) {
    on_device_.hurry();
    channel_.alarm().check();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// NCCL's shutdown can hang, or take seconds on one rank. As a collective it is timed like any
// other, and the last barrier keeps a slow rank from mistaking closed sockets for crashes.
void Communicator::shut_down() {
  if (device_.is_cpu() || !channel_.abandoned()) {
    wait_for_device(UINT64_MAX);
    channel_.queue().wait(
        channel_.post({.operation = fmt::format("the shutdown of the {} backend", name(backend_))},
                      {}, [&](auto&) { transport_ ? transport_->shut_down() : void(); }));
  }
  channel_.gather({.operation = kGoodbye});
  channel_.watchdog().stop();
}

void Communicator::close(const std::optional<FailureReport>& trouble) noexcept {
  if (closed_.exchange(true)) return;
  try {
    if (trouble) channel_.watchdog().fail(*trouble, true);
    auto payloads = channel_.gather({.operation = kLeave}, deferred_checks_.append_to({}));
    if (const auto error = deferred_checks_.take_from(payloads)) {
      if (rank() == 0) print_lines(*error);
      note_unthrown_failure();
    }
    shut_down();
  } catch (const std::exception& error) {
    // If the alarm was raised before, its reason has been printed and this does nothing.
    channel_.watchdog().fail({.summary = message_of(error), .bad_input = is_bad_input(error)},
                             true);
    note_failure(is_bad_input(error));
    channel_.watchdog().wait_for_abort();
  }
  // If CUDA never answers, the alarm has been raised by now, and its deadline ends the process.
  on_device_.stop();
}

}  // namespace lockstep::detail
