// CUDA's calls that register and launch kernels, most of which nvcc's generated code makes.
#include <mutex>
#include <unordered_map>

#include <c10/util/Type.h>

#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/kernels/registry.h>
#include <lockstep/simulator/machine/rehearsal.h>

using namespace lockstep::simulator;

namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

// What `<<<…>>>` has said, until the launch that follows takes it.
Configuration& pushed() {
  thread_local Configuration configuration;
  return configuration;
}

/// The mangled name of each kernel, by the host function that launches it.
struct KernelNames {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> by_function;
};

std::string name_of(const void* function) {
  auto& names = immortal<KernelNames>();
  const std::scoped_lock lock(names.mutex);
  const auto found = names.by_function.find(function);
  return found != names.by_function.end() ? c10::demangle(found->second) : "without a name";
}

bool is_valid(const Configuration& configuration) {
  const auto& [grid, block, shared_bytes, stream] = configuration;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  return grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x <= INT32_MAX && grid.y <= 65535 &&
         grid.z <= 65535 && threads > 0 && threads <= 1024 && block.z <= 64 &&
         shared_bytes <= size_t{227} << 10;
}

cudaError_t launch_kernel(const void* function, const Configuration& configuration,
                          void** arguments) {
  return in_context([&] {
    if (!is_valid(configuration)) return cudaErrorInvalidConfiguration;
    if (gpu_of(configuration.stream) != current_gpu()) return cudaErrorInvalidResourceHandle;
    if (Rehearsal* const rehearsal = Rehearsal::current()) {
      ++rehearsal->launches;
      return cudaSuccess;
    }
    const std::string name = name_of(function);
    if (launch_on_host(name, configuration.grid, configuration.block, arguments,
                       configuration.stream)) {
      return cudaSuccess;
    }
    // A dry run gives no values, and a foreign kernel's results are left as they were.
    if (settings().shapes_only) {
      ++report().launches;
      return cudaSuccess;
    }
    return unsupported("the kernel " + name.substr(0, 300) +
                       ". It runs LibTorch's dense operators and lockstep's own kernels");
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are CUDA's names
LOCKSTEP_STUB(__cudaRegisterFatBinary, 0)
LOCKSTEP_STUB(__cudaRegisterFatBinaryEnd, 0)
LOCKSTEP_STUB(__cudaRegisterVar, 0)
LOCKSTEP_STUB(__cudaUnregisterFatBinary, 0)

// Called while LibTorch is loaded, before this library's own initialisers have run.
LOCKSTEP_EXPORT void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  auto& names = immortal<KernelNames>();
  const std::scoped_lock lock(names.mutex);
  names.by_function.emplace(function, name);
}

LOCKSTEP_EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

LOCKSTEP_EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                                     cudaStream_t stream) {
  pushed() = {grid, block, shared_bytes, stream};
  return 0;
}

LOCKSTEP_EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block,
                                                       size_t* shared_bytes, cudaStream_t* stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(pushed().grid, pushed().block, pushed().shared_bytes, pushed().stream);
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block,
                                               void** arguments, size_t shared_bytes,
                                               cudaStream_t stream) {
  return launch_kernel(kernel, {grid, block, shared_bytes, stream}, arguments);
}

// LibTorch compiles a few operators when they are first used, and launches them through the driver.
LOCKSTEP_STUB(cuModuleLoadData, 0)

LOCKSTEP_EXPORT int cuModuleGetFunction(void** function, void*, const char*) {
  *function = static_cast<void*>(&immortal<KernelNames>());  // Anything but null.
  return 0;
}

LOCKSTEP_EXPORT int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, cudaStream_t stream,
                                   void** arguments) {
  return launch_kernel(
      function, {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream},
      arguments);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

LOCKSTEP_EXPORT cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim,
                                             void** args, size_t sharedMem, cudaStream_t stream) {
  return launch_kernel(func, {gridDim, blockDim, sharedMem, stream}, args);
}

LOCKSTEP_EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func,
                                                void** args) {
  return launch_kernel(
      func, {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream}, args);
}

LOCKSTEP_STUB(cudaFuncSetAttribute, cudaSuccess)

LOCKSTEP_EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void*) {
  *attr = {};
  attr->maxThreadsPerBlock = 1024;
  attr->ptxVersion = attr->binaryVersion = 90;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* numBlocks,
                                                                                   const void*, int,
                                                                                   size_t,
                                                                                   unsigned) {
  *numBlocks = 4;
  return cudaSuccess;
}
