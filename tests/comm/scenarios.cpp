// Jobs in which a rank misbehaves, for test_hangs.py to watch from outside.
// usage: scenarios NAME CULPRIT
#include <unistd.h>

#include <csignal>
#include <thread>

#include <lockstep/lockstep.h>

namespace {

using namespace std::chrono_literals;
using lockstep::ProcessGroup;

std::optional<ProcessGroup> global_group;

struct Failing : torch::data::Dataset<Failing> {
  explicit Failing(bool fails) : fails(fails) {}
  torch::data::Example<> get(size_t /*index*/) override {
    if (fails) throw std::runtime_error("the disk is on fire");
    return {torch::ones({4}), torch::ones({1})};
  }
  std::optional<size_t> size() const override { return 100; }

  bool fails;
};

void run(const ProcessGroup& group, const std::string& name, bool culprit) {
  torch::nn::Linear model(4, 4);
  model->to(group.device());
  const lockstep::DistributedDataParallel ddp(group, *model);
  const auto step = [&] {
    model(torch::full({4}, group.rank() + 1.0, group.device())).sum().backward();
  };
  const auto nap = [&](auto duration) {
    std::this_thread::sleep_for(culprit ? duration : duration * 0);
  };
  const std::map<std::string, std::function<void()>> by_culprit{
      {"throw", [] { throw std::runtime_error("the disk is on fire"); }},
      {"bad_shape", [&] { model(torch::ones({5}, group.device())); }},
      {"exit", [] { std::exit(3); }},
      {"kill", [] { raise(SIGKILL); }},
      {"stop", [] { raise(SIGSTOP); }},
      {"stuck", [&] { nap(1h); }},
      {"extra_barrier", [&] { group.barrier(); }},
      {"slow",
       [&] {
         const auto slow = group.slow_section("sorting the shelves");
         nap(3s);
       }},
      {"stop_while_slow", [&] {
         const auto slow = group.slow_section();
         nap(2s);
         raise(SIGSTOP);
       }}};

  step();
  if (culprit && name == "return") return;
  if (culprit && by_culprit.contains(name)) by_culprit.at(name)();
  if (name == "loss_meets_count") culprit ? void(group.reduce(0.5)) : void(group.reduce(3));
  if (name == "same_size") {
    const auto tensor = torch::ones({8}, group.device());
    culprit ? group.broadcast(tensor) : group.all_reduce(tensor);
  }
  if (name == "loader") {
    const auto loader = lockstep::make_data_loader(group, Failing(culprit),
                                                   torch::data::DataLoaderOptions(8).workers(1));
    for ([[maybe_unused]] auto& batch : *loader) step();
  }
  for (int count = 0; count < (name == "straggle" ? 150 : 3); ++count) {
    if (name == "straggle") nap(50ms);
    step();
  }
  if (name == "last_nan") {
    (model->weight * (culprit ? NAN : 1)).sum().backward();
    torch::optim::SGD(model->parameters(), 0.1).step();
  }
  if (name == "last_drift") model->bias.detach().add_(culprit ? 1 : 0);
  if (name == "rest") std::this_thread::sleep_for(500ms);
  if (name == "exit_0") std::exit(0);
  if (name == "global_group") global_group = group;
}

// A host program that has its own log, and outlives a failed job.
int host(int culprit) {
  lockstep::set_log_handler([](std::string_view lines) { std::cout << "log: " << lines; });
  static std::atomic<int> asked = 0;
  lockstep::set_exit_handler([](int status) { asked = status; });
  const ProcessGroup group = lockstep::init_process_group();
  try {
    run(group, "throw", group.rank() == culprit);
  } catch (const std::exception& error) {
    lockstep::report(error);
  }
  while (asked == 0) std::this_thread::sleep_for(10ms);
  std::cout << "still here, and asked to exit with " << asked << '\n';
  return 0;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  if (argv[1] == std::string_view("host")) return host(std::stoi(argv[2]));
  const auto main = [&] {
    const ProcessGroup group = lockstep::init_process_group();
    struct sigaction action{};
    sigaction(SIGTERM, nullptr, &action);
    if (action.sa_handler != SIG_DFL) throw std::logic_error("the library took over a signal");
    run(group, argv[1], group.rank() == std::stoi(argv[2]));
  };
  if (std::getenv("CATCH") == nullptr) return main(), 0;
  try {
    main();
  } catch (const std::exception& error) {
    return lockstep::report(error);
  }
}
