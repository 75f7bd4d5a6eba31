#pragma once

// Streams and events. A stream runs its launches in order. One that is idle runs a launch at once,
// on the caller's thread. One that waits, for a collective or for another stream, queues it for a
// thread of its own, so the host runs ahead as it does of a real GPU.
#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include <cuda_runtime_api.h>

#include <lockstep/simulator/machine/races.h>

/// A point in a stream: all that had been launched there when the event was recorded.
struct CUevent_st {  // NOLINT(readability-identifier-naming): CUDA's name
  int gpu = 0;
  /// When the stream came to that point. Null for an event without timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time = {};
  /// Null until it is recorded.
  CUstream_st* stream = nullptr;
  lockstep::simulator::VectorClock clock = {};
  /// Whether it was last recorded in a capture.
  bool is_captured = false;
};

namespace lockstep::simulator {

using Event = CUevent_st;

struct Launch {
  /// It must live for ever.
  std::string_view name;
  std::vector<Access> accesses = {};
  /// If it throws, the GPU has failed.
  std::function<void()> run;
  /// Whether `run` waits for others, and so must stay off the caller's thread.
  bool waits = false;
};

/// The launches that a stream has been given during a capture.
struct Graph {
  uint64_t id = 0;
  std::vector<Launch> launches = {};
  /// False once a call has done what a capture forbids.
  bool is_valid = true;
};

/// On the current GPU. A blocking stream and the default stream wait for each other.
cudaStream_t create_stream(bool blocking);
/// The GPU of a stream. The default stream is the current GPU's.
int gpu_of(cudaStream_t stream);

/// Checks it for races, and runs or queues it. During a capture it is only noted.
void launch(cudaStream_t stream, Launch work);

/// The graph that the stream is being captured into, or null. Only the capturing program uses it.
std::unique_ptr<Graph>& capture_of(cudaStream_t stream);

void record(Event& event, cudaStream_t stream);
void wait_for_event(cudaStream_t stream, const Event& event);
/// An event at the stream's present end.
Event end_of(cudaStream_t stream);

/// Whether it has finished. A thread that asks for the first time is told that it has not.
bool query(const Event& event);
/// For two recorded events with timing. Empty until both have finished.
std::optional<float> milliseconds_between(const Event& start, const Event& end);
/// These block the host. Each counts as a wait, unless an earlier one has covered it.
void synchronize(const Event& event);
void synchronize_gpu(int gpu);

/// What LibTorch's allocator does, for telling a missing `record_stream` from a missing wait.
void note_allocation(const void* address, size_t bytes);
void note_free(const void* address);

/// For the exit of the process: lets running computations end, and starts no more.
void stop_streams();

}  // namespace lockstep::simulator
