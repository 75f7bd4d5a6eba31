// NCCL's calls. A collective is a launch like any other, which holds its stream up until all ranks
// have come to it.
#include <nccl.h>

#include <cmath>
#include <cstring>
#include <future>
#include <thread>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/machine/interconnect.h>
#include <lockstep/simulator/machine/memory.h>
#include <lockstep/simulator/machine/streams.h>

using namespace lockstep::simulator;

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name
  int rank;
  int size;
  int gpu;
  Interconnect interconnect;
  int64_t collectives = 0;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> aborted = false;
  Event last_collective = {};
};

namespace {

using Action = NcclFault::Action;

const NcclFault* fault_at(const std::string& place, int rank) {
  const auto found = std::ranges::find_if(settings().nccl_faults, [&](const NcclFault& fault) {
    return fault.place == place && fault.rank.value_or(rank) == rank;
  });
  return found != settings().nccl_faults.end() ? &*found : nullptr;
}

// Does what --nccl asks of a call on the host. Nothing ends such a hang but the end of the process.
ncclResult_t misbehave_on_host(const char* place, int rank) {
  const NcclFault* const fault = fault_at(place, rank);
  if (fault == nullptr) return ncclSuccess;
  while (fault->action == Action::hang) std::this_thread::sleep_for(std::chrono::hours(1));
  std::this_thread::sleep_for(std::chrono::duration<double>(fault->delay_seconds));
  return fault->action == Action::fail ? ncclSystemError : ncclSuccess;
}

// The same for a collective. One that fails sets the communicator's error, and like one that hangs
// it keeps its stream until the abort.
void misbehave_in_collective(ncclComm& comm, int64_t number) {
  const NcclFault* const fault = fault_at(std::to_string(number), comm.rank);
  if (fault == nullptr || fault->action == Action::scramble) return;
  if (fault->action == Action::freeze) is_frozen() = true;
  if (fault->action == Action::fail) comm.error = ncclRemoteError;
  comm.interconnect.wait_for_abort(fault->action == Action::delay ? fault->delay_seconds
                                                                  : INFINITY);
}

// Swaps the halves of a collective's result, if --nccl asks for that.
void scramble(const ncclComm& comm, int64_t number, const Access& output) {
  const NcclFault* const fault = fault_at(std::to_string(number), comm.rank);
  if (fault == nullptr || fault->action != Action::scramble) return;
  char* const first = static_cast<char*>(on_host(const_cast<void*>(output.address)));
  std::rotate(first, first + (output.run_bytes / 2), first + output.run_bytes);
}

// Collective. NCCL tells hosts apart by NCCL_HOSTID if that is set, and GPUs by their bus ids.
void refuse_shared_gpus(ncclComm& comm) {
  const char* const host = std::getenv("NCCL_HOSTID");
  const size_t own = std::hash<std::string>()(
      fmt::format("{} {}", host != nullptr ? host : "", visible_gpus()[comm.gpu]));
  comm.interconnect.share(&own, sizeof own, [&](size_t, size_t, std::span<char* const> ranks) {
    const auto is_own = [&](const char* other) {
      return std::memcmp(other, &own, sizeof own) == 0;
    };
    if (std::ranges::count_if(ranks, is_own) > 1)
      fault("several ranks use one GPU, which NCCL refuses as \"Duplicate GPU detected\".");
  });
}

ncclResult_t unsupported_in_nccl(const std::string& what) {
  unsupported(what);
  return ncclInvalidUsage;
}

at::ScalarType dtype_of(ncclDataType_t type) {
  constexpr std::array kDtypes{at::kChar,   at::kByte,     at::kInt,           at::kUInt32,
                               at::kLong,   at::kUInt64,   at::kHalf,          at::kFloat,
                               at::kDouble, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e5m2};
  return kDtypes.at(type);
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * c10::elementSize(dtype_of(type));
}

struct Collective {
  const char* name;
  /// The arguments that the ranks must agree on, beyond the name and the size.
  std::string settings;
  Access input;
  Access output;
  Interconnect::Consumer consume;
};

ncclResult_t enqueue(ncclComm& comm, cudaStream_t stream, const Collective& collective) {
  if (comm.aborted || gpu_of(stream) != comm.gpu) return ncclInvalidArgument;
  for (const Access* access : {&collective.input, &collective.output}) {
    if (access->run_bytes > 0 && owner_of(access->address) != comm.gpu) return ncclInvalidArgument;
  }
  ++report().collectives;
  const auto run = [&comm, collective, number = ++comm.collectives] {
    const auto& [name, settings, input, output, consume] = collective;
    misbehave_in_collective(comm, number);
    if (number == 1) refuse_shared_gpus(comm);
    if (!comm.interconnect.agree(fmt::format("{} {} {}", name, input.run_bytes, settings))) {
      // Real NCCL checks nothing, and hangs or mixes the data up.
      if (!comm.aborted) fault(fmt::format("the ranks disagree on NCCL's collective #{}.", number));
      comm.interconnect.wait_for_abort(INFINITY);
    } else if (too_large_to_compute(input.run_bytes)) {
      clear(const_cast<void*>(output.address), output.run_bytes);
    } else {
      comm.interconnect.share(on_host(input.address), input.run_bytes, consume);
      scramble(comm, number, output);
    }
  };
  // A communicator's collectives run in the order of their calls, on whichever streams.
  wait_for_event(stream, comm.last_collective);
  launch(stream, {collective.name, {collective.input, collective.output}, run, /*waits=*/true});
  comm.last_collective = end_of(stream);
  return ncclSuccess;
}

// Combines the ranks' inputs, and keeps the bytes from `first` on that fill the output. Like a ring
// of GPUs, it rounds to the dtype after each rank.
Interconnect::Consumer reducing(void* output, size_t first, size_t bytes, ncclDataType_t type,
                                ncclRedOp_t op) {
  return [=](size_t offset, size_t length, std::span<char* const> ranks) {
    const size_t begin = std::max(offset, first);
    const size_t end = std::min(offset + length, first + bytes);
    if (begin >= end) return;
    const auto elements = static_cast<int64_t>((end - begin) / bytes_of(1, type));
    const auto tensor = [&](char* data) { return at::from_blob(data, {elements}, dtype_of(type)); };
    at::Tensor result = tensor(static_cast<char*>(on_host(output)) + (begin - first));
    result.copy_(tensor(ranks[0] + (begin - offset)));
    for (char* const data : ranks.subspan(1)) {
      const at::Tensor next = tensor(data + (begin - offset));
      if (op == ncclSum || op == ncclAvg) result.add_(next);
      if (op == ncclProd) result.mul_(next);
      if (op == ncclMax) at::maximum_out(result, result, next);
      if (op == ncclMin) at::minimum_out(result, result, next);
    }
    if (op != ncclAvg) return;
    result.div_(std::ssize(ranks), result.is_floating_point()
                                       ? std::nullopt
                                       : std::optional<std::string_view>("trunc"));
  };
}

std::string agreed(ncclDataType_t type, int op, int root = 0) {
  return fmt::format("{} {} {}", static_cast<int>(type), op, root);
}

}  // namespace

LOCKSTEP_EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {};
  Interconnect::create().copy(uniqueId->internal, sizeof uniqueId->internal - 1);
  return ncclSuccess;
}

LOCKSTEP_EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId,
                                              int rank) {
  if (enter_context() != cudaSuccess) return ncclUnhandledCudaError;
  if (const ncclResult_t error = misbehave_on_host("init", rank)) return error;
  try {
    // Never freed, since LibTorch's watchdog and the queued collectives may outlast its end.
    *comm = new ncclComm{rank, nranks, current_gpu(), {commId.internal, rank, nranks}};
    return ncclSuccess;
  } catch (const std::system_error& error) {
    return unsupported_in_nccl(std::string("NCCL here: ") + error.what());
  }
}

LOCKSTEP_EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks,
                                                    ncclUniqueId commId, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, nranks, commId, rank);
}

// All ranks are in this process, and each waits for the others as it joins.
LOCKSTEP_EXPORT ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  std::vector<std::future<ncclResult_t>> joining;
  for (int rank = 0; rank < ndev; ++rank) {
    joining.push_back(std::async(std::launch::async, [=] {
      current_gpu() = devlist != nullptr ? devlist[rank] : rank;
      return ncclCommInitRank(&comm[rank], ndev, id, rank);
    }));
  }
  ncclResult_t result = ncclSuccess;
  for (auto& each : joining) result = std::max(result, each.get());
  return result;
}

LOCKSTEP_EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (const ncclResult_t error = misbehave_on_host("abort", comm->rank)) return error;
  comm->aborted = true;
  comm->interconnect.abort();
  return ncclSuccess;
}

LOCKSTEP_EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return cudaEventSynchronize(&comm->last_collective) == cudaSuccess ? ncclSuccess
                                                                     : ncclUnhandledCudaError;
}

LOCKSTEP_EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ncclResult_t error = misbehave_on_host("shutdown", comm->rank);
  return error != ncclSuccess ? error : ncclCommFinalize(comm);
}

LOCKSTEP_EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  *asyncError = comm->error;
  return ncclSuccess;
}

LOCKSTEP_EXPORT const char* ncclGetLastError(ncclComm_t) { return "(NCCL is simulated)"; }

LOCKSTEP_EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

LOCKSTEP_EXPORT ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

LOCKSTEP_EXPORT ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                           cudaStream_t stream) {
  const size_t bytes = bytes_of(count, datatype);
  return enqueue(*comm, stream,
                 {"ncclAllReduce",
                  agreed(datatype, op),
                  {sendbuff, bytes, false},
                  {recvbuff, bytes, true},
                  reducing(recvbuff, 0, bytes, datatype, op)});
}

LOCKSTEP_EXPORT ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count,
                                        ncclDataType_t datatype, ncclRedOp_t op, int root,
                                        ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, datatype);
  const size_t kept = comm->rank == root ? bytes : 0;
  return enqueue(*comm, stream,
                 {"ncclReduce",
                  agreed(datatype, op, root),
                  {sendbuff, bytes, false},
                  {recvbuff, kept, true},
                  reducing(recvbuff, 0, kept, datatype, op)});
}

LOCKSTEP_EXPORT ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff,
                                               size_t recvcount, ncclDataType_t datatype,
                                               ncclRedOp_t op, ncclComm_t comm,
                                               cudaStream_t stream) {
  const size_t bytes = bytes_of(recvcount, datatype);
  return enqueue(*comm, stream,
                 {"ncclReduceScatter",
                  agreed(datatype, op),
                  {sendbuff, bytes * comm->size, false},
                  {recvbuff, bytes, true},
                  reducing(recvbuff, bytes * comm->rank, bytes, datatype, op)});
}

LOCKSTEP_EXPORT ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                                           ncclDataType_t datatype, ncclComm_t comm,
                                           cudaStream_t stream) {
  const size_t bytes = bytes_of(sendcount, datatype);
  const auto gather = [=](size_t offset, size_t length, std::span<char* const> ranks) {
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      std::memcpy(static_cast<char*>(on_host(recvbuff)) + (rank * bytes) + offset, ranks[rank],
                  length);
    }
  };
  return enqueue(*comm, stream,
                 {"ncclAllGather",
                  "",
                  {sendbuff, bytes, false},
                  {recvbuff, bytes * comm->size, true},
                  gather});
}

LOCKSTEP_EXPORT ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                                           ncclDataType_t datatype, int root, ncclComm_t comm,
                                           cudaStream_t stream) {
  const size_t bytes = bytes_of(count, datatype);
  const bool is_root = comm->rank == root;
  const size_t written = is_root && sendbuff == recvbuff ? 0 : bytes;
  const auto receive = [=](size_t offset, size_t length, std::span<char* const> ranks) {
    std::memcpy(static_cast<char*>(on_host(recvbuff)) + offset, ranks[root], length);
  };
  return enqueue(*comm, stream,
                 {"ncclBroadcast",
                  agreed(datatype, 0, root),
                  {is_root ? sendbuff : recvbuff, bytes, false},
                  {recvbuff, written, true},
                  receive});
}

LOCKSTEP_EXPORT ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root,
                                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

LOCKSTEP_STUB(ncclGroupStart, ncclSuccess)
LOCKSTEP_STUB(ncclGroupEnd, ncclSuccess)

// The real library would crash on a simulated communicator.
#define LOCKSTEP_NOT_IN_NCCL(name) LOCKSTEP_STUB(name, unsupported_in_nccl(#name))
LOCKSTEP_NOT_IN_NCCL(ncclAlltoAll)
LOCKSTEP_NOT_IN_NCCL(ncclCommRegister)
LOCKSTEP_NOT_IN_NCCL(ncclCommShrink)
LOCKSTEP_NOT_IN_NCCL(ncclCommSplit)
LOCKSTEP_NOT_IN_NCCL(ncclCommWindowRegister)
LOCKSTEP_NOT_IN_NCCL(ncclRecv)
LOCKSTEP_NOT_IN_NCCL(ncclRedOpCreatePreMulSum)
LOCKSTEP_NOT_IN_NCCL(ncclSend)
