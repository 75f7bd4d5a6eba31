// CUDA's calls about devices and errors. Each GPU has the limits of an H100.
#include <cstdio>
#include <cstring>
#include <utility>

#include <lockstep/simulator/api/api.h>

using namespace lockstep::simulator;

namespace {

bool exists(int gpu) { return gpu >= 0 && gpu < std::ssize(visible_gpus()); }

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp p{};
  std::strcpy(p.name, "Simulated GPU");
  p.uuid.bytes[0] = static_cast<char>(visible_gpus()[gpu] + 1);
  p.pciDomainID = 0xffff;  // No real device has it, so sysfs says nothing of these.
  p.pciBusID = visible_gpus()[gpu];
  p.totalGlobalMem = settings().memory_bytes;
  p.major = settings().capability / 10;
  p.minor = settings().capability % 10;
  p.warpSize = 32;
  p.multiProcessorCount = 132;
  p.l2CacheSize = 50 << 20;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.unifiedAddressing = 1;
  return p;
}

}  // namespace

LOCKSTEP_EXPORT cudaError_t cudaGetLastError() { return std::exchange(last_error(), cudaSuccess); }
LOCKSTEP_EXPORT cudaError_t cudaPeekAtLastError() { return last_error(); }

LOCKSTEP_EXPORT cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return note(*count > 0 ? cudaSuccess : cudaErrorNoDevice);
}

LOCKSTEP_EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = current_gpu();
  return note(exists(*device) ? cudaSuccess : cudaErrorNoDevice);
}

LOCKSTEP_EXPORT cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return note(cudaErrorInvalidDevice);
  current_gpu() = device;
  return enter_context();
}

LOCKSTEP_EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!exists(device)) return note(cudaErrorInvalidDevice);
  *prop = properties_of(device);
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (!exists(device)) return note(cudaErrorInvalidDevice);
  const cudaDeviceProp p = properties_of(device);
  const std::map<cudaDeviceAttr, size_t> known{
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrL2CacheSize, p.l2CacheSize},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize}};
  *value = known.contains(attr) ? static_cast<int>(known.at(attr)) : 0;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  if (!exists(device)) return note(cudaErrorInvalidDevice);
  const cudaDeviceProp p = properties_of(device);
  std::snprintf(pciBusId, len, "%04x:%02x:00.0", p.pciDomainID, p.pciBusID);
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int, int) {
  *canAccessPeer = 0;
  return cudaSuccess;
}

// The driver's calls. LibTorch opens libcuda.so.1 for these, which is this library's name.
LOCKSTEP_STUB(cuInit, 0)
LOCKSTEP_STUB(cuCtxSetCurrent, 0)
// NVRTC asks for the driver's private functions, and does without them.
LOCKSTEP_STUB(cuGetExportTable, cudaErrorNotSupported)

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names
LOCKSTEP_EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = static_cast<int>(has_context(device));
  return 0;
}

LOCKSTEP_EXPORT int cuCtxGetCurrent(void** context) {
  *context = static_cast<void*>(&current_gpu());  // Anything but null.
  return enter_context();
}
// NOLINTEND(readability-identifier-naming)
