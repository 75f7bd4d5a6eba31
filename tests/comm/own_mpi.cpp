// A program that starts and ends MPI itself, without threads, and uses it between the steps.
#include <lockstep/comm/mpi/api.h>
#include <lockstep/lockstep.h>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const auto group = lockstep::init_process_group({.backend = lockstep::Backend::mpi});
  torch::nn::Linear model(1, 1);
  const lockstep::DistributedDataParallel ddp(group, *model);
  model(torch::full({1}, group.rank(), at::kFloat)).sum().backward();
  int ranks = 1;
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::cout << c10::str(ranks, " ranks, gradient ", model->weight.grad().item<double>(), "\n");
  MPI_Finalize();
}
