#include <unistd.h>

#include <lockstep/io/output_file.h>

#include "support/testing.h"

namespace {

std::filesystem::path scratch_root() {
  return std::filesystem::temp_directory_path() / ("lockstep-test-" + std::to_string(getpid()));
}

}  // namespace

std::filesystem::path lockstep::test::scratch_folder() {
  static int folders = 0;
  auto folder = scratch_root() / std::to_string(++folders);
  std::filesystem::create_directories(folder);
  return folder;
}

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  at::globalContext().setAllowTF32CuDNN(false);
  const int status = RUN_ALL_TESTS();
  lockstep::io::remove_tree(scratch_root());
  return status;
}
