#pragma once

// What the program `keeper` and the process that starts it have to agree on.
namespace lockstep::trainer {

/// The descriptor of the socket that it watches, which the kept program has too.
inline constexpr int kKeptSocket = 3;
/// Its exit status if the program cannot be started, which is also a shell's.
inline constexpr int kCannotStart = 127;

}  // namespace lockstep::trainer
