#pragma once

namespace lockstep::detail {

/// Whether the process was started with SIGHUP ignored.
bool started_under_nohup();

}  // namespace lockstep::detail
