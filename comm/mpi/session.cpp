#include <future>

#include <fmt/format.h>

#include <lockstep/comm/control/messages.h>
#include <lockstep/comm/mpi/api.h>
#include <lockstep/comm/mpi/mpi.h>
#include <lockstep/comm/process_exit.h>

namespace lockstep::detail {
namespace {

// MPI's calls cannot be interrupted, and before the ranks have met there is no watchdog.
template <class Function>
void within(Seconds timeout, int rank, const Function& function) {
  std::promise<void> done;
  const std::jthread guard([&, finished = done.get_future()] {
    if (finished.wait_for(timeout) == std::future_status::ready) return;
    print_lines(from_rank(
        rank, fmt::format("timed out after {} s in init_process_group, inside MPI. Check that "
                          "every rank calls it, and that the hosts can reach each other.",
                          timeout.count())));
    force_exit(1);
  });
  const Scope release(nullptr, [&](void*) { done.set_value(); });
  function();
}

void start_mpi() {
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
  at_orderly_exit([] {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Finalize();
  });
}

void adopt_ranks(launcher::Launch& launch) {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (launch.uses_mpi() && size != launch.size) {
    throw std::invalid_argument(fmt::format(
        "{} started {} ranks, but MPI sees {}. lockstep was built with {}: use its mpirun.",
        name(launch.launcher), launch.size, size, mpi_version()));
  }
  if (launch.uses_mpi()) return;
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
  launch.size = size;
  launch.knows_hosts = true;
  MPI_Comm_rank(MPI_COMM_WORLD, &launch.rank);
  MPI_Comm_rank(host, &launch.local_rank);
  MPI_Comm_size(host, &launch.local_size);
  MPI_Comm_free(&host);
}

// It is 0 if MPI has not been started.
int mpi_ranks() {
  int started = 0;
  int size = 0;
  MPI_Initialized(&started);
  if (started != 0) MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

}  // namespace

Introduction join_mpi(launcher::Launch& launch, Seconds timeout) {
  if (launch.launcher == launcher::Launcher::lockstep_run && launch.size > 1 && mpi_ranks() == 1) {
    throw std::invalid_argument(
        "this program has started MPI, where each rank of lockstep-run would be alone. Start it "
        "with mpirun.");
  }
  if (!launch.uses_mpi() && mpi_ranks() <= 1) return nullptr;
  within(timeout, launch.rank, [&] {
    if (mpi_ranks() == 0) start_mpi();
    adopt_ranks(launch);
  });
  return [timeout, rank = launch.rank](std::string invitation) {
    invitation.resize(64);
    within(timeout, rank, [&] {
      check_mpi(MPI_Bcast(invitation.data(), static_cast<int>(invitation.size()), MPI_BYTE, 0,
                          MPI_COMM_WORLD));
    });
    return invitation;
  };
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  std::string version(text.data());
  version.resize(std::min(version.find_first_of(",\n"), version.size()));
  std::erase(version, '\t');
  return version;
}

}  // namespace lockstep::detail
