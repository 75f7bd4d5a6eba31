#include "plan.h"

#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <random>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include <lockstep/launcher/host.h>

namespace lockstep::launcher {
namespace {

int count_in(const std::string& flag, const std::string& text, int least) {
  int count = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (end == text.data() + text.size() && count >= least && count <= 65535) return count;
  throw std::invalid_argument(flag + " takes a number from " + std::to_string(least) +
                              " to 65535, and not \"" + text + "\".");
}

// The socket stays bound, so that the system gives its port to no other program. It does not
// listen, and so rank 0 can.
int reserve_port() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0 || bind(fd, generic, size) != 0 || getsockname(fd, generic, &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot find a free port");
  }
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return ntohs(address.sin_port);
}

}  // namespace

RunOptions parse_arguments(const std::vector<std::string>& arguments,
                           const Environment& environment) {
  RunOptions options;
  auto next = arguments.begin();
  while (next != arguments.end() && next->starts_with('-')) {
    const std::string& argument = *next++;
    if (argument == "--") break;
    if (argument == "--share-gpu") {
      options.shares_gpu = true;
      continue;
    }
    const std::string flag = argument.substr(0, argument.find('='));
    const bool ranks = flag == "-n" || flag == "-np";
    if (!ranks && flag != "--restarts")
      throw std::invalid_argument("there is no option " + flag + ".");
    std::string value = argument.substr(std::min(flag.size() + 1, argument.size()));
    if (flag == argument && next != arguments.end()) value = *next++;
    (ranks ? options.ranks : options.restarts) = count_in(flag, value, ranks ? 1 : 0);
  }
  options.program.assign(next, arguments.end());
  if (options.program.empty()) throw std::invalid_argument("name a program to run.");
  if (options.ranks == 0) options.ranks = std::max(count_gpus(environment), 1);
  return options;
}

namespace {

void check_program(const std::string& program, const Environment& environment) {
  const bool searched = program.find('/') == std::string::npos && environment.contains("PATH");
  std::istringstream folders(searched ? environment.at("PATH") : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access(folder.append("/").append(program).c_str(), X_OK) == 0) return;
  }
  if (access(program.c_str(), X_OK) == 0) return;
  throw std::invalid_argument("there is no program \"" + program +
                              "\". Give its path, or put it on PATH.");
}

}  // namespace

std::vector<std::string> resolve_program(std::vector<std::string> command,
                                         const Environment& environment) {
  if (command[0].ends_with(".py")) {
    if (access(command[0].c_str(), R_OK) != 0)
      throw std::invalid_argument("there is no script \"" + command[0] + "\". Give its path.");
    const auto chosen = environment.find("LOCKSTEP_PYTHON");
    const bool is_chosen = chosen != environment.end() && !chosen->second.empty();
    command.insert(command.begin(), {is_chosen ? chosen->second : "python3", "-m", "lockstep"});
  }
  check_program(command[0], environment);
  return command;
}

std::vector<Command> plan_job(const RunOptions& options) {
  const std::string size = std::to_string(options.ranks);
  static const std::string port = std::to_string(reserve_port());
  // Rank 0 answers only those who know the id, and other users cannot read a process's variables.
  std::random_device entropy;
  const std::string id =
      kOwnRunId + std::to_string(std::uniform_int_distribution<uint64_t>()(entropy));
  std::vector<Command> ranks;
  for (int rank = 0; rank < options.ranks; ++rank) {
    const std::string number = std::to_string(rank);
    // The run's id makes these variables win over those of a launcher further out.
    ranks.push_back({options.program,
                     {{"RANK", number},
                      {"LOCAL_RANK", number},
                      {"WORLD_SIZE", size},
                      {"LOCAL_WORLD_SIZE", size},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"MASTER_PORT", port},
                      {"TORCHELASTIC_RUN_ID", id},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                      // A job that a Python rank starts has ranks of its own.
                      {"LOCKSTEP_PARENT_RANK", ""}}});
    // Otherwise a set of strings, such as of class names, has another order on each rank.
    if (std::getenv("PYTHONHASHSEED") == nullptr) ranks.back().variables["PYTHONHASHSEED"] = "0";
  }
  return ranks;
}

}  // namespace lockstep::launcher
