// Ranks that fork, or that look at what joining a job did to their process, for
// test_whole_process.py to watch from outside.
// usage: whole_process NAME [mpi]
#include <malloc.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include <lockstep/lockstep.h>

namespace {

using lockstep::ProcessGroup;

// Static, so that a child's `exit` destroys them.
std::optional<ProcessGroup> group;
std::optional<lockstep::DistributedDataParallel> ddp;

// One write, so that the ranks' lines do not mix.
void say(const auto&... parts) { std::cout << c10::str(parts..., '\n') << std::flush; }

pid_t start_child(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(15);  // A child that hangs must not outlive its test.
  work();
  std::exit(0);
}

void say_how_it_ended(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  WIFEXITED(status) ? say("child: status ", WEXITSTATUS(status))
                    : say("child: signal ", WTERMSIG(status));
}

void say_refusals(const std::vector<std::function<void()>>& calls) {
  for (const auto& call : calls) {
    try {
      call();
    } catch (const std::logic_error& error) {
      say("refused: ", error.what());
    }
  }
}

void fork_during_training(const std::string& name, lockstep::Backend backend) {
  const lockstep::StopSignals signals;
  group = lockstep::init_process_group({.backend = backend, .print_table = false});
  torch::nn::Linear model(4, 4);
  ddp.emplace(*group, *model);
  const auto backward = [&] { model(torch::ones({4})).sum().backward(); };
  backward();
  const torch::Tensor ones = torch::ones({8});
  lockstep::Work pending = group->all_reduce_async(ones);

  const std::map<std::string, std::function<void()>> children{
      {"exit_0", [] {}},
      {"exit_3", [] { std::exit(3); }},
      {"throw", [] { throw std::runtime_error("the disk is on fire"); }},
      {"report", [] { std::exit(lockstep::report(std::runtime_error("the disk is on fire"))); }},
      {"destroy",
       [&] {
         pending = {};
         ddp.reset();
         group.reset();
       }},
      {"grandchild", [] { say_how_it_ended(start_child([] {})); }},
      {"write", [&] { model->bias.mutable_grad().fill_(100); }},
      {"terminated", [] { pause(); }},
      {"collectives", [&] {
         const auto slow = group->slow_section();
         say_refusals({[&] { group->all_reduce(ones); }, [] { group->barrier(); },
                       [] { group->barrier_async().wait(); }, [&] { pending.wait(); },
                       [] { group->together([] { say("the work ran"); }); },
                       [] { lockstep::init_process_group(); }, backward});
       }}};
  if (group->rank() == 0) {
    const pid_t child = start_child(children.at(name));
    if (name == "terminated") kill(child, SIGTERM);
    say_how_it_ended(child);
  }
  pending.wait();
  backward();
  if (name == "terminated") raise(SIGTERM);
  say("gradient ", model->bias.grad().mean().item<float>(), ", stop ", signals.received(*group));
  ddp.reset();
}

void die_before_child(lockstep::Backend backend) {
  group = lockstep::init_process_group({.backend = backend});
  if (group->rank() == 1) {
    start_child([] {
      close(STDOUT_FILENO);
      close(STDERR_FILENO);
      pause();
    });
    raise(SIGKILL);
  }
  group->barrier();
}

void join_in_child_of_lone_rank() {
  group = lockstep::init_process_group();
  say_how_it_ended(start_child([] { say("sum ", lockstep::init_process_group().reduce(2)); }));
}

// One child destroys the checkpoints during a save, and another outlives them.
void fork_while_saving() {
  group = lockstep::init_process_group();
  torch::Tensor state = torch::zeros({1 << 23});
  std::optional<lockstep::Checkpoints> checkpoints(std::in_place, *group, "checkpoints");
  checkpoints->track("state", state);
  checkpoints->save(1);
  say_how_it_ended(start_child([&] { checkpoints.reset(); }));
  const pid_t survivor = start_child([] { pause(); });
  checkpoints.emplace(*group, "checkpoints");
  say("resumed from ", checkpoints->resume().value_or(0));
  kill(survivor, SIGKILL);
}

int allowed_cpus() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  return CPU_COUNT(&mask);
}

// By default glibc gives a block of this size a mapping of its own, and returns it when it is
// freed.
bool malloc_keeps_large_blocks() {
  const size_t before = mallinfo2().hblks;
  void* volatile const block = std::malloc(size_t{30} << 20);
  const bool from_heap = mallinfo2().hblks == before;
  std::free(block);
  return from_heap;
}

void say_what_changed(const std::function<ProcessGroup()>& join) {
  constexpr int kThreads = 3;
  at::set_num_threads(kThreads);
  const int threads = at::get_num_threads();
  const int cpus = allowed_cpus();
  const std::terminate_handler handler = std::get_terminate();
  group = join();
  say("changed:", std::get_terminate() != handler ? " terminate" : "",
      malloc_keeps_large_blocks() ? " malloc" : "",
      at::get_num_threads() != threads ? " threads" : "",
      allowed_cpus() != cpus ? " affinity" : "");
}

}  // namespace

int main(int argc, char** argv) {
  const std::string name = argv[1];
  const auto backend = argc > 2 ? lockstep::Backend::mpi : lockstep::Backend::shm;
  const lockstep::GroupOptions options{.backend = backend,
                                       .configure_process = name == "configure"};
  if (name == "configure" || name == "leave_alone") {
    say_what_changed([&] { return lockstep::init_process_group(options); });
  } else if (name == "leave_alone_later") {
    say_what_changed([&] { return lockstep::init_process_group([&] { return options; }); });
  } else if (name == "orphan") {
    die_before_child(backend);
  } else if (name == "saving") {
    fork_while_saving();
  } else if (name == "own_job") {
    join_in_child_of_lone_rank();
  } else {
    fork_during_training(name, backend);
  }
}
