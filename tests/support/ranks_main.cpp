// usage: lockstep-run -n N rank_tests shm|late|nccl [GoogleTest flags]
//        mpirun -np N rank_tests mpi [GoogleTest flags]
#include <unistd.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/nccl/nccl.h>
#include <lockstep/io/output_file.h>
#include <lockstep/launcher/launch.h>

#include "support/late_transport.h"
#include "support/testing.h"

namespace lockstep::test {
namespace {

constexpr int kSkipped = 77;

const ProcessGroup* the_group = nullptr;
std::filesystem::path scratch_root;

int run_tests(const std::string& backend) {
  const auto launch = launcher::detect_launch(launcher::current_environment());
  const bool shares_gpu = std::getenv(launcher::kShareGpu) != nullptr;
  if (backend == "nccl" && !shares_gpu && std::ssize(detail::visible_gpus()) < launch.local_size) {
    std::cout << "skipped: this needs " << launch.local_size << " GPUs\n";
    return kSkipped;
  }
  const std::map<std::string, Backend> backends{{"shm", Backend::shm},
                                                {"late", Backend::shm},
                                                {"mpi", Backend::mpi},
                                                {"nccl", Backend::nccl}};
  const ProcessGroup group = init_process_group({.backend = backends.at(backend)});
  if (group.backend() != backends.at(backend)) throw std::runtime_error("got another backend");
  if (backend == "late") {
    auto inner = group.communicator().use(nullptr, Backend::shm, at::kCPU);
    group.communicator().use(std::make_unique<LateTransport>(std::move(inner)), Backend::shm,
                             at::kCPU);
  }
  at::globalContext().setAllowTF32CuDNN(false);
  the_group = &group;
  scratch_root = std::filesystem::temp_directory_path() /
                 ("lockstep-test-" + group.all_gather(std::to_string(getpid()))[0]);

  const int status = RUN_ALL_TESTS();
  const bool failed = group.any(status != 0);
  if (group.rank() == 0) lockstep::io::remove_tree(scratch_root);
  return failed ? 1 : 0;
}

}  // namespace

const ProcessGroup& group() { return *the_group; }

std::filesystem::path scratch_folder() {
  static int folders = 0;
  auto folder = scratch_root / std::to_string(++folders);
  if (rank() == 0) std::filesystem::create_directories(folder);
  group().barrier();
  return folder;
}

}  // namespace lockstep::test

int main(int argc, char** argv) {
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleMock(&argc, argv);
  return lockstep::test::run_tests(argc > 1 ? argv[1] : "shm");
}
