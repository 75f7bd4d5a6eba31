#pragma once

#include <lockstep/comm/control/alarm.h>
#include <lockstep/comm/control/connections.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

/// Starts MPI if an mpirun started this process, or joins the MPI that the program has started,
/// whose ranks then replace those in `launch`. Null if the job does without MPI.
Introduction join_mpi(launcher::Launch& launch, Seconds timeout);

/// Collective, after `join_mpi`. CPU tensors through a communicator of our own.
std::unique_ptr<Transport> make_mpi_transport(const Alarm& alarm, bool one_host);

/// The MPI library's name and version, or "none".
std::string mpi_version();

}  // namespace lockstep::detail
