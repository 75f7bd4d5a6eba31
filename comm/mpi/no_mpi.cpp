#include "mpi.h"

namespace lockstep::detail {

Introduction join_mpi(launcher::Launch& launch, Seconds /*timeout*/) {
  if (launch.uses_mpi() && launch.size > 1 && launch.store_port == 0) {
    throw std::invalid_argument(
        "mpirun started this job, but lockstep was built without MPI. Build it with MPI, or start "
        "the job with lockstep-run.");
  }
  return nullptr;
}

std::unique_ptr<Transport> make_mpi_transport(const Alarm& /*alarm*/, bool /*one_host*/) {
  return nullptr;
}

std::string mpi_version() { return "none"; }

}  // namespace lockstep::detail
