#pragma once

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <lockstep/comm/control/connections.h>

namespace lockstep::detail {

using Store = c10::intrusive_ptr<c10d::TCPStore>;

/// Serves a TCP store on `address` alone. Port 0 takes any free one.
Store serve_store(Address address, Seconds timeout);
Store connect_to_store(const std::string& host, int port, Seconds timeout);

/// Introduces the ranks through the TCP store that their launcher serves.
Introduction introduce_by_store(const launcher::Launch& launch, Seconds timeout);

}  // namespace lockstep::detail
