#include "call.h"

#include <algorithm>

#include <lockstep/comm/control/wire.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

struct Decoded {
  bool gives_up = false;
  std::string_view operation;
  std::string_view dtype;
  int64_t elements = 0;
  std::string_view file;
  uint32_t line = 0;
  std::string_view payload;

  explicit Decoded(std::string_view message) {
    wire::unpack(message, gives_up, operation, dtype, elements, file, line, payload);
  }
};

}  // namespace

std::string encode(const Call& call, std::string_view payload) {
  std::string_view file = call.site.file;
  file.remove_prefix(file.rfind('/') + 1);
  return wire::pack(call.gives_up, call.operation, call.dtype, call.elements, file, call.site.line,
                    payload);
}

std::string describe_encoded(std::string_view message) {
  const Decoded call(message);
  std::string text(call.operation);
  if (!call.dtype.empty()) {
    text += " of " + std::to_string(call.elements) + " " + std::string(call.dtype);
  }
  if (call.line != 0) text += " at " + std::string(call.file) + ":" + std::to_string(call.line);
  return text;
}

std::string describe(const Call& call) { return describe_encoded(encode(call, {})); }

std::string list_calls(const std::vector<std::string>& messages) {
  std::vector<std::string> calls;
  std::vector<std::vector<int>> callers;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const std::string call = describe_encoded(messages[rank]);
    const auto index = std::ranges::find(calls, call) - calls.begin();
    if (index == std::ssize(calls)) {
      calls.push_back(call);
      callers.emplace_back();
    }
    callers[index].push_back(rank);
  }
  std::string text;
  for (size_t index = 0; index < calls.size(); ++index) {
    text += "  " + launcher::name_ranks(callers[index]) + ": " + calls[index] + "\n";
  }
  return text;
}

std::optional<std::string> some_give_up(const std::vector<std::string>& messages) {
  const auto gives_up = [](const std::string& each) { return each.front() != 0; };
  const auto first = std::ranges::find_if(messages, gives_up);
  if (first == messages.end() || std::ranges::all_of(messages, gives_up)) return {};
  return std::string(Decoded(*first).payload);
}

MatchedCalls decode(const std::vector<std::string>& messages) {
  MatchedCalls matched;
  matched.payloads.reserve(messages.size());
  const Decoded first(messages.front());
  bool match = true;
  bool somebody_left = false;
  for (const std::string& message : messages) {
    const Decoded call(message);
    match &= call.operation == first.operation && call.dtype == first.dtype &&
             call.elements == first.elements;
    somebody_left |= call.operation == kLeave;
    matched.one_site &= call.file == first.file && call.line == first.line;
    matched.payloads.emplace_back(call.payload);
  }
  if (!match) {
    matched.mismatch =
        list_calls(messages) +
        (somebody_left ? "A rank left while others went on. In a loop of uneven length, run "
                         "`while (group.any(has_batch))` and let idle ranks call "
                         "ddp.backward({}, 0)."
                       : "Every rank must make the same collective calls in the same order. Look "
                         "for one under `if (rank == 0)`, in a loop of uneven length, or for a "
                         "backward that threw on some ranks only.") +
        " An LBFGS closure must return the same loss on every rank, as ddp.backward_mean does.";
  }
  return matched;
}

}  // namespace lockstep::detail
