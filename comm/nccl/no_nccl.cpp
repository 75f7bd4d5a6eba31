#include "nccl.h"

namespace lockstep::detail {

bool built_with_nccl() { return false; }

std::vector<std::string> visible_gpus() { return {}; }

std::string pci_address(int /*gpu*/) { return {}; }

std::unique_ptr<Transport> make_nccl_transport(ControlChannel& /*channel*/,
                                               c10::Device /*device*/) {
  return nullptr;
}

std::string nccl_version() { return "none"; }

}  // namespace lockstep::detail
