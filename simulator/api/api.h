#pragma once

// What the stand-ins for NVIDIA's C functions share. The library is preloaded, so the dynamic
// linker finds each of them before the real one.
#include <string>

#include <cuda_runtime_api.h>

#include <lockstep/simulator/machine/gpus.h>

#define LOCKSTEP_EXPORT extern "C" __attribute__((visibility("default")))

/// Defines a function that ignores its arguments. The assembler's name spares it a declaration of
/// them, which NVIDIA's headers would otherwise demand.
#define LOCKSTEP_STUB(name, result)                 \
  LOCKSTEP_EXPORT int stub_##name() __asm__(#name); \
  int stub_##name() { return result; }

namespace lockstep::simulator {

/// Runs the body of a call that needs a context. A body that returns nothing has succeeded.
template <class Body>
cudaError_t in_context(const Body& body) {
  if (const cudaError_t error = enter_context(); error != cudaSuccess) return error;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return note(body());
  }
}

/// Reports something that the simulator cannot do, so that it never passes for done.
inline cudaError_t unsupported(const std::string& what) {
  fault("the simulator cannot run " + what + ".");
  return note(cudaErrorNotSupported);
}

}  // namespace lockstep::simulator
