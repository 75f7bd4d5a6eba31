#pragma once

#include <functional>

#include <lockstep/comm/process_group.h>

// Observers of single operators. They slow every operator down a little, so they are for short use.
// An observer must not throw.
namespace lockstep::detail {

/// While the result lives, calls `observer` after each cast on this thread.
Scope observe_casts(std::function<void(const at::Tensor& from, const at::Tensor& to)> observer);

/// While the result lives, calls `observer` before each operator, on any thread, that gets `tensor`
/// or an alias of it.
Scope observe_uses(const at::Tensor& tensor, std::function<void()> observer);

}  // namespace lockstep::detail
