#pragma once

// Unless it is told otherwise, Open MPI pins each rank to one core: eight ranks get the first eight
// cores of one socket, whichever GPUs they drive. That starves their data loaders, so lockstep
// widens such a binding. One that the user or a scheduler chose is left alone.
#include <string>
#include <vector>

#include <lockstep/launcher/launch.h>

namespace lockstep::launcher {

/// Whether mpirun's command line or variables say where the ranks are to run.
bool chooses_binding(const std::vector<std::string>& command, const Environment& environment);

/// Whether this process descends from an mpirun that chose no binding. Only the ranks on mpirun's
/// own host can tell.
bool started_by_bare_mpirun(const Environment& environment);

/// The CPUs among `granted` that a list such as "0-15,32-47" names, or all of them if it names
/// none.
std::vector<int> prefer_cpus(const std::vector<int>& granted, const std::string& list);

/// Lets all threads of this process use the CPUs that Open MPI itself was granted on this host. If
/// `gpu_address` is a GPU's PCI address, it keeps to those on that GPU's NUMA node.
void widen_binding(const std::string& gpu_address);

}  // namespace lockstep::launcher
