#include "helper.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include <fmt/format.h>

#include <lockstep/core/stop_signals.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/keeper_protocol.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer::language {
namespace {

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

void stop_if_signalled() {
  if (StopSignals::pending()) throw std::runtime_error("a signal has asked the job to stop.");
}

std::filesystem::path Helper::folder() { return installed_file("python") / "lockstep_helper"; }

Helper::~Helper() { end(); }

int Helper::end() {
  if (keeper_ == 0) return 0;
  shutdown(socket_, SHUT_RDWR);
  close(socket_);
  int status = 0;
  waitpid(std::exchange(keeper_, 0), &status, 0);
  return WEXITSTATUS(status);
}

void Helper::start() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot start the Python helper");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  // The helper talks on a socket of its own, so that a reward may print what it likes.
  posix_spawn_file_actions_adddup2(&files, ends[1], kKeptSocket);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  // Otherwise it would keep the job's sockets open after this rank's death.
  posix_spawn_file_actions_addclosefrom_np(&files, kKeptSocket + 1);
  // The keeper has to outlast any signal to this process's group.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigmask(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  // What is preloaded under the trainer, such as the simulated GPUs, is not meant for Python.
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_PRELOAD=")) environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  std::array<std::string, 3> words{installed_file("../../libexec/lockstep/keeper"), interpreter(),
                                   folder() / "__main__.py"};
  const std::array<char*, 4> arguments{words[0].data(), words[1].data(), words[2].data(), nullptr};
  const int error = posix_spawn(&keeper_, arguments[0], &files, &attributes, arguments.data(),
                                environment.data());
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  close(ends[1]);
  socket_ = ends[0];
  if (error == 0) return;
  keeper_ = 0;
  close(socket_);
  throw std::system_error(error, std::generic_category(), "cannot start " + words[0]);
}

std::string Helper::exchange(std::string_view request, std::optional<Seconds> limit,
                             const OnLine& on_line) {
  const auto began = std::chrono::steady_clock::now();
  std::string line;
  std::array<char, 1 << 16> piece{};
  while (true) {
    stop_if_signalled();
    if (limit && std::chrono::steady_clock::now() - began > *limit) throw Timeout{};
    pollfd ready{socket_, static_cast<int16_t>(request.empty() ? POLLIN : POLLIN | POLLOUT)};
    if (poll(&ready, 1, /*timeout=*/100) <= 0) continue;
    if (ready.revents == POLLOUT) {
      const ssize_t sent =
          send(socket_, request.data(), request.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      request.remove_prefix(std::max<ssize_t>(sent, 0));
      continue;
    }
    const ssize_t count = read(socket_, piece.data(), piece.size());
    if (count <= 0 && end() == kCannotStart)
      throw std::invalid_argument("cannot start the Python helper. " + advice());
    if (count <= 0) throw std::runtime_error("the Python helper has died. " + advice());
    std::string_view rest(piece.data(), count);
    for (size_t at = 0; (at = rest.find('\n')) != std::string::npos; rest.remove_prefix(at + 1)) {
      line += rest.substr(0, at);
      if (!line.starts_with('+')) return line;
      on_line(std::string_view(line).substr(1));
      line.clear();
    }
    line += rest;
  }
}

io::Json Helper::call(const std::string& function, const io::Json& arguments,
                      std::optional<Seconds> limit, const OnLine& on_line) {
  if (keeper_ == 0) start();
  const std::string request =
      io::to_text(io::Json{{"function", function}, {"arguments", arguments}}) + '\n';
  io::Json reply;
  try {
    reply = io::parse_json(exchange(request, limit, on_line));
  } catch (...) {
    end();
    throw;
  }
  if (reply.contains("bad_input"))
    throw std::invalid_argument(reply["bad_input"].get<std::string>());
  if (reply.contains("failure")) throw std::runtime_error(reply["failure"].get<std::string>());
  return std::move(reply["result"]);
}

}  // namespace lockstep::trainer::language
