#pragma once

// The simulated machine as one process sees it: its GPUs, its errors and its report.
#include <string>

#include <cuda_runtime_api.h>

#include <lockstep/simulator/report.h>
#include <lockstep/simulator/settings.h>

namespace lockstep::simulator {

/// Never destroyed, since CUDA is still called while the process exits.
template <class T>
T& immortal() {
  static auto* const instance = new T();
  return *instance;
}

const Settings& settings();
Report& report();

/// Prints a fault of the program, once, and records it in the report.
void fault(const std::string& text);

/// Whether work on this many bytes is left out, under --shapes-only. Its result is then zeros.
bool too_large_to_compute(size_t bytes);

/// The GPUs that CUDA_VISIBLE_DEVICES leaves, by their numbers on the machine.
const std::vector<int>& visible_gpus();

/// This thread's GPU, as an index into `visible_gpus`. As in CUDA, a new thread starts on 0.
int& current_gpu();
bool has_context(int gpu);

/// What every call that needs a context starts with. It creates one on the current GPU, which is a
/// fault unless that is the rank's own. It fails once the process has begun to exit.
cudaError_t enter_context();

/// Notes an error for cudaGetLastError, and returns it.
cudaError_t note(cudaError_t error);
cudaError_t& last_error();

/// Work on a GPU has failed. As after a device-side assert, every later wait for it fails too, so
/// the host never reads what that work left.
void fail_on_device(const std::string& text);
cudaError_t device_error();

/// Once this is set, a query of an event never returns, as with a driver that has locked up.
std::atomic<bool>& is_frozen();

}  // namespace lockstep::simulator
