// LibTorch's ProcessGroupNCCL does the stream handling: each collective waits for the caller's
// stream, runs on a stream of its own, and keeps its tensors from the allocator until `wait`.
#define USE_C10D_NCCL 1  // as in those builds of LibTorch that define it

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/Logging.h>
#include <c10/util/env.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace nccl_backend = c10d;
#else  // Later versions of LibTorch have only its successor.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace nccl_backend = c10d::nccl2;
#endif

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/nccl/nccl.h>
#include <lockstep/comm/store.h>

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;
using nccl_backend::ProcessGroupNCCL;

// LibTorch's watchdog would end the process without naming anybody, so ours has to come first.
constexpr std::chrono::hours kNever{24 * 365};
constexpr Seconds kStoreTimeout{1800};

template <class Options>
Options reducing(Reduce op) {
  constexpr std::array kOps{c10d::ReduceOp::SUM, c10d::ReduceOp::MIN, c10d::ReduceOp::MAX};
  Options options;
  options.reduceOp = c10d::ReduceOp(kOps.at(static_cast<size_t>(op)));
  return options;
}

Store share_store(ControlChannel& channel) {
  const Connections& connections = channel.connections();
  const Store own = connections.rank == 0
                        ? serve_store({.ip = connections.interface.ip}, kStoreTimeout)
                        : Store();
  uint16_t port = own ? own->getPort() : 0;
  wire::unpack(channel.gather({.operation = "starting NCCL"}, wire::pack(port))[0], port);
  return own ? own : connect_to_store(connections.udp_addresses[0].host(), port, kStoreTimeout);
}

// Options holds an ncclConfig_t, which may be larger in LibTorch's nccl.h than in ours. To find out
// without overrunning memory, this constructs one in an oversized buffer.
void check_nccl_header() {
  alignas(ProcessGroupNCCL::Options) static std::array<std::byte, 4096> room;
  static const size_t theirs = (new (room.data()) ProcessGroupNCCL::Options)->config.size;
  if (theirs <= sizeof(ncclConfig_t)) return;
  throw std::invalid_argument(fmt::format(
      "this lockstep was built with the nccl.h of NCCL {}.{}, which is older than LibTorch's. "
      "Build it again, with LOCKSTEP_NCCL_INCLUDE_DIR set to the folder of LibTorch's own nccl.h.",
      NCCL_MAJOR, NCCL_MINOR));
}

// Destroying an event takes a lock of CUDA's that a stuck thread may hold. So the events of
// finished collectives are kept for later ones.
class EventPool {
 public:
  at::cuda::CUDAEvent take() {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) return {};
    at::cuda::CUDAEvent event = std::move(spare_.back());
    spare_.pop_back();
    return event;
  }

  void give_back(at::cuda::CUDAEvent event) {
    const std::scoped_lock lock(mutex_);
    spare_.push_back(std::move(event));
  }

 private:
  std::mutex mutex_;
  std::vector<at::cuda::CUDAEvent> spare_;
};

// One collective on the GPU. LibTorch's Work owns the collective's tensors, so it is dropped as
// soon as a stream has waited for it, and an event then tells the watchdog when it is over.
class Launched {
 public:
  explicit Launched(std::shared_ptr<EventPool> events)
      : events_(std::move(events)), joined_(events_->take()) {}
  ~Launched() { events_->give_back(std::move(joined_)); }

  void start(c10::intrusive_ptr<c10d::Work> work) { work_ = std::move(work); }

  void join(c10::Device device) {
    // Without a timeout this blocks the current stream, and not the host.
    work_->wait();
    const std::scoped_lock lock(mutex_);
    joined_.record(c10::cuda::getCurrentCUDAStream(device.index()));
    work_.reset();
  }

  bool finished(c10::Device device) const {
    // On a thread that has no device yet, CUDA would make a context on GPU 0.
    const c10::cuda::CUDAGuard guard(device);
    // In CUDA's default mode, a query from any thread breaks a graph that another is capturing.
    const c10::cuda::CUDAStreamCaptureModeGuard mode(cudaStreamCaptureModeThreadLocal);
    const std::scoped_lock lock(mutex_);
    if (!work_) return joined_.query();
    // A Work that has failed counts as completed.
    const bool completed = work_->isCompleted();
    if (const std::exception_ptr error = work_->exception()) std::rethrow_exception(error);
    return completed;
  }

 private:
  mutable std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> work_;
  std::shared_ptr<EventPool> events_;
  at::cuda::CUDAEvent joined_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(ControlChannel& channel, c10::Device device)
      : device_(device), store_(share_store(channel)) {
    c10::cuda::set_device(device.index());
    // Or every rank polls rank 0 for LibTorch's own timeout, which never comes, and buries our
    // report under stack traces once rank 0 has gone.
    c10::utils::set_env("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/false);
    const auto options = ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNever;
    group_ = c10::make_intrusive<ProcessGroupNCCL>(store_, channel.rank(), channel.size(), options);
    // Connecting can hang. Inside a collective, the watchdog times it.
    channel.queue().wait(channel.post({.operation = "connecting the GPUs with NCCL"}, {},
                                      [&](auto&) { group_->eagerConnectSingleDevice(device); }));
  }

  Transfer prepare(const Collective& collective) override {
    const auto launched = std::make_shared<Launched>(events_);
    return {.launch = [this, collective, launched] { launched->start(launch(collective)); },
            .join = [launched, device = device_] { launched->join(device); },
            .finished =
                [this, launched] {
                  const bool finished = launched->finished(device_);
                  if (!finished) check_for_error();
                  return finished;
                }};
  }

  void abort() override {
    Group held = group();
    if (!held) return;
    // LibTorch's watchdog would log our abort as a system error of NCCL's, with a stack trace,
    // below the report of the real cause. The job is over by now, unless it is a lone rank's.
    if (held->getSize() > 1) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
    // It is never destroyed: after an error, its destructor would wait for a thread that sleeps for
    // a minute.
    held.release()->abort();
  }

  void shut_down() override {
    group()->shutdown();
    Group last;  // Destroyed outside the lock, since that too can hang.
    const std::scoped_lock lock(mutex_);
    last.swap(group_);
  }

 private:
  using Group = c10::intrusive_ptr<ProcessGroupNCCL>;

  Group group() const {
    const std::scoped_lock lock(mutex_);
    return group_;
  }

  // LibTorch's watchdog notes an error at once, but throws it only a minute later.
  void check_for_error() const {
    if (const Group held = group(); !held || held->getError() == c10d::ErrorType::SUCCESS) return;
    throw std::runtime_error(
        "NCCL has reported an error, most often a lost peer or link. Run with NCCL_DEBUG=WARN to "
        "see its cause.");
  }

  c10::intrusive_ptr<c10d::Work> launch(const Collective& collective) const {
    const Group nccl = group();
    if (!nccl) throw std::logic_error("a collective was called after its group had ended.");
    // Unlike view(-1), this also gives a single element the stride 1 that a view as bytes needs.
    const auto flat = [](const at::Tensor& x) {
      return x.tensor_data().as_strided({x.numel()}, {1});
    };
    at::Tensor input = flat(collective.input);
    at::Tensor output = flat(collective.output);
    if (collective.kind == Kind::all_gather || collective.kind == Kind::broadcast) {
      // They are sent as bytes, since NCCL lacks some of LibTorch's dtypes.
      input = input.view(at::kByte);
      output = output.view(at::kByte);
    }
    std::vector<at::Tensor> in_place{output};
    switch (collective.kind) {
      case Kind::all_reduce:
        return nccl->allreduce(in_place, reducing<c10d::AllreduceOptions>(collective.op));
      case Kind::reduce_scatter:
        return nccl->_reduce_scatter_base(output, input,
                                          reducing<c10d::ReduceScatterOptions>(collective.op));
      case Kind::all_gather:
        return nccl->_allgather_base(output, input);
      case Kind::broadcast:
        break;
    }
    c10d::BroadcastOptions options;
    options.rootRank = collective.root;
    return nccl->broadcast(in_place, options);
  }

  c10::Device device_;
  /// Rank 0 serves it for as long as this transport lives.
  Store store_;
  std::shared_ptr<EventPool> events_ = std::make_shared<EventPool>();
  mutable std::mutex mutex_;
  Group group_;
};

}  // namespace

bool built_with_nccl() { return true; }

std::vector<std::string> visible_gpus() {
  std::vector<std::string> gpus;
  for (int index = 0; index < c10::cuda::device_count(); ++index) {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
    const auto uuid = std::bit_cast<std::array<uint8_t, 16>>(properties.uuid);
    gpus.push_back(fmt::format("GPU-{:02x}", fmt::join(uuid, "")));
  }
  if (!gpus.empty()) check_nccl_header();
  return gpus;
}

std::string pci_address(int gpu) {
  std::array<char, 32> text{};
  C10_CUDA_CHECK(cudaDeviceGetPCIBusId(text.data(), text.size(), gpu));
  std::string address(text.data());
  std::ranges::transform(address, address.begin(), [](char c) { return std::tolower(c); });
  return address;
}

std::unique_ptr<Transport> make_nccl_transport(ControlChannel& channel, c10::Device device) {
  return std::make_unique<NcclTransport>(channel, device);
}

std::string nccl_version() {
  // The library that is loaded, which need not be the one whose header we were built with.
  return fmt::format("{}, CUDA {}.{}", c10d::getNcclVersion(), CUDART_VERSION / 1000,
                     CUDART_VERSION % 1000 / 10);
}

}  // namespace lockstep::detail
