#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/site.h>

namespace lockstep::detail {

/// One rank's description of a collective. The ranks' n-th calls must agree in all but the site.
struct Call {
  /// Such as "all_reduce(sum)" or "broadcast(from 0)".
  std::string operation;
  /// Empty if no tensor travels.
  std::string dtype = {};
  int64_t elements = 0;
  Site site = {};
  /// Calls from different lines are legal but suspect, as when a loss meets a count.
  bool expects_one_site = false;
  /// The rank has left the agreed order after an error. Whatever the other ranks call in its place
  /// throws, and they make this call next.
  bool gives_up = false;
};

/// The operation of the call that a rank makes when its group is destroyed. It waits there for as
/// long as the others work.
inline constexpr const char* kLeave = "the end of the process group";
/// That of the very last call, after the backend's shutdown. Only then may a rank close its
/// sockets.
inline constexpr const char* kGoodbye = "the wait for all ranks to shut down";

/// "all_reduce(sum) of 12 Float at main.cpp:40"
std::string describe(const Call& call);

/// The call and a payload, as they go to the other ranks.
std::string encode(const Call& call, std::string_view payload);

/// If some of the encoded calls give up, but not all: the payload of the first that does.
std::optional<std::string> some_give_up(const std::vector<std::string>& messages);

/// The result of comparing the ranks' encoded calls.
struct MatchedCalls {
  std::vector<std::string> payloads;
  /// If the calls differ: who called what, where.
  std::optional<std::string> mismatch;
  bool one_site = true;
};

MatchedCalls decode(const std::vector<std::string>& messages);

/// describe() of an encoded call.
std::string describe_encoded(std::string_view message);

/// One line for each distinct call, with the ranks that made it.
std::string list_calls(const std::vector<std::string>& messages);

}  // namespace lockstep::detail
