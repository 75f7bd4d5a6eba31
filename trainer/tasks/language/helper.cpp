#include "helper.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer::language {
namespace {

// The helper talks on this descriptor, so that a reward may print what it likes.
constexpr int kHelpersSocket = 3;

std::string interpreter() {
  if (const char* chosen = std::getenv("LOCKSTEP_PYTHON"); chosen != nullptr && *chosen != '\0')
    return chosen;
  const std::filesystem::path of_checkout = installed_file("interpreter");
  return io::is_there(of_checkout) ? of_checkout.string() : "python3";
}

std::string advice() {
  return fmt::format(
      "It runs under {}. Set LOCKSTEP_PYTHON to a Python that has transformers and jinja2.",
      interpreter());
}

}  // namespace

std::filesystem::path Helper::folder() { return installed_file("python") / "lockstep_helper"; }

Helper::~Helper() {
  if (process_ == 0) return;
  close(socket_);
  kill(-process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

void Helper::start() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot start the Python helper");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], kHelpersSocket);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  // Otherwise it would keep the job's sockets open after this rank's death.
  posix_spawn_file_actions_addclosefrom_np(&files, kHelpersSocket + 1);
  // In a group of its own, Ctrl-C does not end it while the step that is to be saved needs it.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  // What is preloaded under the trainer, such as the simulated GPUs, is not meant for Python.
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_PRELOAD=")) environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  std::array<std::string, 2> words{interpreter(), folder() / "__main__.py"};
  const std::array<char*, 3> arguments{words[0].data(), words[1].data(), nullptr};
  const int error = posix_spawnp(&process_, arguments[0], &files, &attributes, arguments.data(),
                                 environment.data());
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  close(ends[1]);
  socket_ = ends[0];
  if (error == 0) return;
  process_ = 0;
  close(socket_);
  throw std::invalid_argument(fmt::format("cannot start the Python helper: {}. {}",
                                          std::generic_category().message(error), advice()));
}

std::string Helper::read_line(std::optional<Seconds> limit) {
  const auto began = std::chrono::steady_clock::now();
  std::string line;
  std::array<char, 1 << 16> piece{};
  while (!line.ends_with('\n')) {
    if (limit && std::chrono::steady_clock::now() - began > *limit) throw Timeout{};
    pollfd ready{socket_, POLLIN};
    if (poll(&ready, 1, /*timeout=*/100) <= 0) continue;
    const ssize_t count = read(socket_, piece.data(), piece.size());
    if (count == 0 || (count < 0 && errno != EINTR))
      throw std::runtime_error("the Python helper has died. " + advice());
    if (count > 0) line.append(piece.data(), count);
  }
  return line;
}

io::Json Helper::call(const std::string& function, const io::Json& arguments,
                      std::optional<Seconds> limit) {
  if (process_ == 0) start();
  const std::string request =
      io::to_text(io::Json{{"function", function}, {"arguments", arguments}}) + '\n';
  for (std::string_view rest = request; !rest.empty();) {
    const ssize_t sent = send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) break;  // Reading will say that it has died.
    if (sent > 0) rest.remove_prefix(sent);
  }
  io::Json reply = io::parse_json(read_line(limit));
  if (reply.contains("bad_input"))
    throw std::invalid_argument(reply["bad_input"].get<std::string>());
  if (reply.contains("failure")) throw std::runtime_error(reply["failure"].get<std::string>());
  return std::move(reply["result"]);
}

}  // namespace lockstep::trainer::language
