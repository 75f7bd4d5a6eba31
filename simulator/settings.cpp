#include "settings.h"

#include <charconv>
#include <regex>
#include <stdexcept>

#include <fmt/format.h>

namespace lockstep::simulator {
namespace {

int count_for(const std::string& flag, const std::string& text, int most) {
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (end == text.data() + text.size() && count >= 1 && count <= most) return count;
  throw std::invalid_argument(
      fmt::format("{} takes a whole number from 1 to {}, and not \"{}\".", flag, most, text));
}

int parse_capability(const std::string& text) {
  std::smatch parts;
  if (std::regex_match(text, parts, std::regex(R"(([1-9]\d?)\.(\d))")))
    return std::stoi(parts.str(1) + parts.str(2));
  throw std::invalid_argument(
      fmt::format("--capability takes a compute capability such as 7.5, and not \"{}\".", text));
}

NcclFault parse_nccl_fault(const std::string& text) {
  const std::regex form(
      R"((hang|fail|freeze|scramble|(\d{1,6})s):(init|abort|shutdown|[1-9]\d{0,8})(:(\d\d?))?)");
  std::smatch parts;
  const auto needs_collective = [&] { return parts[1] == "freeze" || parts[1] == "scramble"; };
  if (!std::regex_match(text, parts, form) || (needs_collective() && parts.str(3)[0] > '9')) {
    throw std::invalid_argument(fmt::format(
        "--nccl takes ACTION:PLACE or ACTION:PLACE:RANK, and not \"{}\". The action is hang, fail "
        "or a delay such as 4s. The place is init, abort, shutdown or a collective's number. A "
        "collective can also freeze or scramble.",
        text));
  }
  NcclFault fault{.place = parts[3]};
  if (parts[1] == "fail") fault.action = NcclFault::Action::fail;
  if (parts[1] == "freeze") fault.action = NcclFault::Action::freeze;
  if (parts[1] == "scramble") fault.action = NcclFault::Action::scramble;
  if (parts[2].matched) {
    fault.action = NcclFault::Action::delay;
    fault.delay_seconds = std::stod(parts[2]);
  }
  if (parts[5].matched) fault.rank = std::stoi(parts[5]);
  return fault;
}

}  // namespace

Settings parse_settings(const std::vector<std::string>& arguments) {
  Settings settings;
  auto next = arguments.begin();
  while (next != arguments.end() && next->starts_with('-')) {
    const std::string& argument = *next++;
    if (argument == "--") break;
    const std::string flag = argument.substr(0, argument.find('='));
    const auto value = [&] {
      if (flag != argument) return argument.substr(flag.size() + 1);
      if (next == arguments.end()) throw std::invalid_argument(flag + " needs a value.");
      return *next++;
    };
    const auto machine_value = [&] {
      std::string text = value();
      settings.machine_options += fmt::format(" {}={}", flag, text);
      return text;
    };
    if (flag == "--gpus") {
      settings.gpus = count_for(flag, machine_value(), kMostGpus);
    } else if (flag == "--memory-mib") {
      settings.memory_bytes = int64_t{count_for(flag, machine_value(), 1 << 24)} << 20;
    } else if (flag == "--capability") {
      settings.capability = parse_capability(machine_value());
    } else if (flag == "--nccl") {
      settings.nccl_faults.push_back(parse_nccl_fault(machine_value()));
    } else if (argument == "--shapes-only") {
      settings.shapes_only = true;
      settings.machine_options += " " + argument;
    } else if (flag == "--report") {
      settings.report = value();
    } else if (argument == "--no-launch") {
      settings.launch = false;
    } else {
      throw std::invalid_argument("there is no option " + argument + ".");
    }
  }
  settings.program.assign(next, arguments.end());
  for (const NcclFault& fault : settings.nccl_faults) {
    if (fault.rank < settings.gpus) continue;
    throw std::invalid_argument(fmt::format("--nccl names rank {}, but the ranks go from 0 to {}.",
                                            *fault.rank, settings.gpus - 1));
  }
  return settings;
}

}  // namespace lockstep::simulator
