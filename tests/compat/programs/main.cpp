// Runs on two CPU ranks, in one of three ways:
//
//     library BACKEND INPUTS OUTPUT   runs every check
//     library bad-input               ends with status 2, after an error on one rank
//     library bad-port                ends with status 1, after check_port has found a fault
#include <iostream>

#include <lockstep/comm/errors.h>
#include <lockstep/core/port_check.h>

#include "net.h"

namespace compat {
namespace {

using lockstep::Backend;

ProcessGroup join(const std::string& name) {
  const std::map<std::string, Backend> backends{
      {"nccl", Backend::nccl}, {"mpi", Backend::mpi}, {"shm", Backend::shm}};
  if (!backends.contains(name)) return lockstep::init_process_group();
  const lockstep::GroupOptions options{
      .backend = backends.at(name), .timeout = std::chrono::seconds(120), .print_table = false};
  if (name == "mpi") return lockstep::init_process_group(options);
  return lockstep::init_process_group([&] { return options; });
}

// With uneven shares, the mean of the ranks' means is not the mean of the batch.
void port_badly(const ProcessGroup& group) {
  Net net = make_net();
  DistributedDataParallel ddp(group, *net);
  lockstep::check_port(ddp, kRows, [&](lockstep::Share share) {
    (loss_sum(net(rows(0, share))) / share.size).backward();
  });
}

void check_everything(const ProcessGroup& group, const fs::path& inputs, const fs::path& output) {
  group.together([&] {
    if (group.rank() == 0) fs::create_directories(output);
  });
  check_options();
  check_group(group, output);
  check_layers(group);
  check_loader(group);
  check_training(group);
  check_checkpoints(group, output);
  check_files(group, inputs, output);
  check_vision_models();
  check_language_models(inputs);
}

}  // namespace
}  // namespace compat

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    const std::string& mode = arguments.at(0);
    const lockstep::StopSignals stop;
    const lockstep::ProcessGroup group = compat::join(mode);
    if (mode == "bad-input") {
      group.together([&] {
        if (group.rank() == 1) throw std::invalid_argument("rank 1 has bad input.");
      });
    } else if (mode == "bad-port") {
      compat::port_badly(group);
    } else {
      compat::expect(group.backend() ==
                     (mode == "mpi" ? lockstep::Backend::mpi : lockstep::Backend::shm));
      compat::check_everything(group, arguments.at(1), arguments.at(2));
      compat::check_stop_signals(group, stop);
      if (group.rank() == 0) std::cout << "Every check passed.\n";
    }
    return 0;
  } catch (const std::exception& error) {
    return lockstep::report(error);
  }
}
