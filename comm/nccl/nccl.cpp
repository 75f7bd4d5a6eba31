// LibTorch's ProcessGroupNCCL does the stream handling: each collective waits for the caller's
// stream, runs on a stream of its own, and keeps its tensors from the allocator until `wait`.
#define USE_C10D_NCCL 1  // as in those builds of LibTorch that define it

#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/nccl/nccl.h>
#include <lockstep/comm/store.h>

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;
using c10d::ProcessGroupNCCL;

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

Store share_store(Channel& channel) {
  const Links& links = channel.links();
  const Store own = links.rank == 0 ? serve_store({.ip = links.listen_ip}, kStoreTimeout) : Store();
  uint16_t port = own ? own->getPort() : 0;
  wire::unpack(channel.gather({.operation = "starting NCCL"}, wire::pack(port))[0], port);
  return own ? own : connect_to_store(links.mailboxes[0].host(), port, kStoreTimeout);
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Channel& channel, c10::Device device) : device_(device) {
    c10::cuda::set_device(device.index());
    const auto options = ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNever;
    group_ = c10::make_intrusive<ProcessGroupNCCL>(share_store(channel), channel.rank(),
                                                   channel.size(), options);
    // Connecting can hang. Inside a collective, the watch times it.
    channel.queue().wait(channel.post({.operation = "connecting the GPUs with NCCL"}, {},
                                      [&](auto&) { group_->eagerConnectSingleDevice(device); }));
  }

  Transfer prepare(const Collective& collective) override {
    const auto work = std::make_shared<c10::intrusive_ptr<c10d::Work>>();
    return {.launch = [this, collective, work] { *work = launch(collective); },
            // Without a timeout this blocks the current stream, and not the host.
            .join = [work] { (*work)->wait(); },
            .finished =
                [work, device = device_] {
                  // On a thread that has no device yet, CUDA would make a context on GPU 0.
                  const c10::cuda::CUDAGuard guard(device);
                  return (*work)->isCompleted();
                }};
  }

  void abort() override {
    if (!ended_.exchange(true)) group_->abort();
  }

  void shut_down() override {
    group_->shutdown();
    ended_ = true;
  }

 private:
  c10::intrusive_ptr<c10d::Work> launch(const Collective& collective) const {
    at::Tensor input = collective.input.tensor_data().view(-1);
    at::Tensor output = collective.output.tensor_data().view(-1);
    if (collective.kind == Kind::all_gather || collective.kind == Kind::broadcast) {
      // NCCL lacks some of LibTorch's dtypes, and moving them takes none.
      input = input.view(at::kByte);
      output = output.view(at::kByte);
    }
    std::vector<at::Tensor> in_place{output};
    switch (collective.kind) {
      case Kind::all_reduce:
        return group_->allreduce(in_place, reducing<c10d::AllreduceOptions>(collective.op));
      case Kind::reduce_scatter:
        return group_->_reduce_scatter_base(output, input,
                                            reducing<c10d::ReduceScatterOptions>(collective.op));
      case Kind::all_gather:
        return group_->_allgather_base(output, input);
      case Kind::broadcast:
        break;
    }
    c10d::BroadcastOptions options;
    options.rootRank = collective.root;
    return group_->broadcast(in_place, options);
  }

  c10::Device device_;
  c10::intrusive_ptr<ProcessGroupNCCL> group_;
  std::atomic<bool> ended_ = false;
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
  return gpus;
}

std::unique_ptr<Transport> make_nccl_transport(Channel& channel, c10::Device device) {
  return std::make_unique<NcclTransport>(channel, device);
}

std::string nccl_version() {
  return fmt::format("{}.{}.{}, CUDA {}.{}", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH,
                     CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

}  // namespace lockstep::detail
