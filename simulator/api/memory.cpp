// CUDA's calls that allocate, copy and fill memory.
#include <cstring>

#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/machine/memory.h>
#include <lockstep/simulator/machine/rehearsal.h>
#include <lockstep/simulator/machine/streams.h>

using namespace lockstep::simulator;

namespace {

cudaError_t allocate_on(int gpu, void** address, size_t bytes) {
  return in_context([&] {
    *address = bytes > 0 ? allocate(bytes, gpu) : nullptr;
    return *address != nullptr || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t wait_and_release(void* address) {
  return in_context([&] {
    if (address == nullptr) return cudaSuccess;
    synchronize_gpu(current_gpu());
    return release(address) ? cudaSuccess : cudaErrorInvalidValue;
  });
}

// In a rehearsal it only takes its place in the stream, so that a wait for it counts as one.
cudaError_t rehearse(Rehearsal& rehearsal, cudaStream_t stream) {
  ++rehearsal.launches;
  launch(stream, {.name = "a copy", .run = [] {}});
  return cudaSuccess;
}

const char* name_of_copy(const void* to, const void* from) {
  if (is_gpu_address(to) == is_gpu_address(from)) return "a copy";
  return is_gpu_address(to) ? "a copy to the GPU" : "a copy from the GPU";
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (Rehearsal* const rehearsal = Rehearsal::current()) {
    rehearsal->cut_short |= !is_gpu_address(to);
    return rehearsal->cut_short ? cudaErrorNotSupported : rehearse(*rehearsal, stream);
  }
  const bool from_pageable = !owner_of(from);
  const bool to_pageable = !owner_of(to);
  report().pageable_uploads += from_pageable ? 1 : 0;

  Launch work{.name = name_of_copy(to, from)};
  if (!from_pageable) work.accesses.push_back({from, bytes, false});
  if (!to_pageable) work.accesses.push_back({to, bytes, true});
  if (too_large_to_compute(bytes)) {
    work.run = [=] { clear(to, bytes); };
  } else if (from_pageable) {
    // CUDA stages pageable memory before it returns, so the caller may reuse it at once.
    work.run = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      std::memcpy(on_host(to), staged.data(), staged.size());
    };
  } else {
    work.run = [=] { std::memmove(on_host(to), on_host(from), bytes); };
  }
  launch(stream, std::move(work));
  // A copy into pageable memory is over when the call returns.
  return to_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

}  // namespace

LOCKSTEP_EXPORT cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return allocate_on(current_gpu(), devPtr, size);
}

LOCKSTEP_EXPORT cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned) {
  return allocate_on(kPinned, pHost, size);
}

LOCKSTEP_EXPORT cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return allocate_on(kPinned, ptr, size);
}

LOCKSTEP_EXPORT cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned) {
  return in_context([&] { pin(ptr, size); });
}

LOCKSTEP_EXPORT cudaError_t cudaFree(void* devPtr) { return wait_and_release(devPtr); }
LOCKSTEP_EXPORT cudaError_t cudaFreeHost(void* ptr) { return wait_and_release(ptr); }
LOCKSTEP_EXPORT cudaError_t cudaHostUnregister(void* ptr) { return wait_and_release(ptr); }

LOCKSTEP_STUB(cudaDeviceGetDefaultMemPool,
              unsupported("the allocator cudaMallocAsync. Unset PYTORCH_CUDA_ALLOC_CONF"))

LOCKSTEP_EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    *free = free_bytes(current_gpu());
    *total = settings().memory_bytes;
  });
}

LOCKSTEP_EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes,
                                                     const void* ptr) {
  *attributes = {};
  if (const std::optional<int> owner = owner_of(ptr)) {
    attributes->type = owner == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = owner == kPinned ? current_gpu() : *owner;
    attributes->devicePointer = const_cast<void*>(ptr);
    attributes->hostPointer = owner == kPinned ? attributes->devicePointer : nullptr;
  }
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count,
                                            cudaMemcpyKind, cudaStream_t stream) {
  return in_context([&] { return copy(dst, src, count, stream); });
}

LOCKSTEP_EXPORT cudaError_t cudaMemcpyPeerAsync(void* dst, int, const void* src, int, size_t count,
                                                cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDefault, stream);
}

LOCKSTEP_EXPORT cudaError_t cudaMemcpy(void* dst, const void* src, size_t count,
                                       cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

LOCKSTEP_EXPORT cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count,
                                            cudaStream_t stream) {
  return in_context([&] {
    if (Rehearsal* const rehearsal = Rehearsal::current()) return rehearse(*rehearsal, stream);
    const auto fill = [=] {
      too_large_to_compute(count) ? clear(devPtr, count)
                                  : void(std::memset(on_host(devPtr), value, count));
    };
    launch(stream, {.name = "a fill", .accesses = {{devPtr, count, true}}, .run = fill});
    return cudaSuccess;
  });
}

LOCKSTEP_EXPORT cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}
