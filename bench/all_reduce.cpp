// group.all_reduce on an ordinary tensor, against MPI_Allreduce and against one copy of it.
#include <lockstep/comm/mpi/api.h>
#include <lockstep/lockstep.h>

#include "timing.h"

int main() {
  using namespace lockstep;
  const ProcessGroup group = init_process_group({.backend = Backend::shm, .print_table = false});
  for (const int kibibytes : {4, 1024, 25 * 1024}) {
    const int count = kibibytes * 256;
    const at::Tensor tensor = at::zeros({count});
    const at::Tensor other = at::zeros({count});
    const auto ours = [&] { group.all_reduce(tensor); };
    const auto mpi = [&] {
      MPI_Allreduce(MPI_IN_PLACE, tensor.data_ptr(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
    const auto copy = [&] { std::memcpy(other.data_ptr(), tensor.data_ptr(), tensor.nbytes()); };
    const auto times =
        bench::in_turns(std::max(10, 40'000 / kibibytes), at::kCPU, {ours, mpi, copy});
    if (group.rank() != 0) continue;
    bench::result(fmt::format("lockstep_{}", kibibytes), times[0]);
    bench::result(fmt::format("mpi_{}", kibibytes), times[1]);
    bench::result(fmt::format("copy_{}", kibibytes), times[2]);
  }
}
