#pragma once

#include <lockstep/launcher/launch.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::launcher {

std::string host_name();

/// Asks the system for this process's resources, all but the GPUs.
Resources inspect_host(const Launch& launch, const Environment& environment);

/// The GPUs that CUDA_VISIBLE_DEVICES names, or else those that nvidia-smi lists. It needs no CUDA.
int count_gpus(const Environment& environment);

/// Rotates CUDA_VISIBLE_DEVICES so that it starts with the GPU that this rank would have chosen.
/// The others stay visible, since NCCL needs them.
void put_own_gpu_first(const Resources& rank, const Environment& environment);

/// Has malloc keep what is freed, unless the environment tunes it. Otherwise it hands a step's
/// activations back to the system, and the next step pays for them again, page by page.
void keep_freed_memory(const Environment& environment);

/// Left alone, NCCL listens on the outside interfaces, even for a lone rank. This confines it to
/// loopback, or on several hosts to `interface` unless NCCL_SOCKET_IFNAME names others. Call it
/// before NCCL starts.
void confine_nccl(const std::string& interface, bool is_loopback);

/// NCCL refuses two ranks on one GPU of one host. This sets its variables so that it takes each
/// rank for a host of its own, and connects them by sockets. Call it before NCCL
/// starts.
void let_nccl_share_a_gpu(int rank);

}  // namespace lockstep::launcher
