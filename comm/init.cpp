#include <cstdlib>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/introduction.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/mpi/mpi.h>
#include <lockstep/comm/nccl/nccl.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/comm/shm/shm.h>
#include <lockstep/comm/shm/shm_exchange.h>
#include <lockstep/comm/store.h>
#include <lockstep/launcher/binding.h>
#include <lockstep/launcher/host.h>
#include <lockstep/version.h>

namespace lockstep {
namespace {

using namespace detail;
using launcher::Environment;
using launcher::Launch;
using launcher::Resources;

std::string variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

Seconds default_timeout(const Environment& environment) {
  const std::string text = variable(environment, "LOCKSTEP_TIMEOUT_S");
  if (text.empty()) return Seconds{600};
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds > 0) return Seconds{std::min(seconds, 1e8)};
  throw std::invalid_argument(fmt::format(
      "LOCKSTEP_TIMEOUT_S is \"{}\". Set it to a positive number of seconds, such as 600.", text));
}

Connections meet_ranks(const Launch& launch, Introduction introduce, const std::string& interface,
                       Seconds timeout) {
  if (!introduce) {
    introduce = launch.launcher_owns_store ? introduce_by_store(launch, timeout)
                                           : introduce_directly(launch, interface, timeout);
  }
  return connect_ranks(launch, introduce, interface, timeout);
}

std::vector<Resources> gather_resources(Communicator& communicator, const Resources& own,
                                        Backend wanted) {
  const auto fields = [](auto& of, const auto& use) {
    return use(of.host, of.local_rank, of.gpus, of.cores, of.host_cores, of.core_quota,
               of.requested_threads, of.bare_mpirun, of.shares_gpu, of.own_gpu_first);
  };
  const auto messages =
      communicator.gather({.operation = fmt::format("init_process_group({})", name(wanted))},
                          fields(own, [](const auto&... all) { return wire::pack(all...); }));
  std::vector<Resources> ranks(messages.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    fields(ranks[rank], [&](auto&... all) { wire::unpack(messages[rank], all...); });
  }
  return ranks;
}

// Collective. Every rank's resources, once a binding that nobody chose has been widened.
std::vector<Resources> claim_resources(Communicator& communicator, const Launch& launch,
                                       const Environment& environment,
                                       const std::vector<std::string>& gpus,
                                       const GroupOptions& options) {
  const auto look_around = [&] {
    Resources own = launcher::inspect_host(launch, environment);
    own.gpus = gpus;
    own.own_gpu_first = options.own_gpu_first;
    if (!options.configure_process) own.requested_threads = at::get_num_threads();
    std::vector<Resources> ranks = gather_resources(communicator, own, options.backend);
    if (!launch.knows_hosts && !environment.contains("LOCAL_RANK"))
      launcher::count_local_ranks(ranks);
    return ranks;
  };
  std::vector<Resources> ranks = look_around();
  if (std::ranges::none_of(ranks, &Resources::bare_mpirun)) return ranks;
  if (const Resources& own = ranks[launch.rank];
      options.configure_process && own.cores.size() == 1) {
    const int gpu = launcher::choose_gpu(own);
    launcher::widen_binding(gpu < std::ssize(gpus) ? pci_address(gpu) : "");
  }
  return look_around();
}

// Training on the CPU of a GPU machine is nearly always an accident, and a slow one to notice.
void warn_of_idle_gpus(const Environment& environment) {
  // CUDA_VISIBLE_DEVICES may hide the GPUs on purpose, or name some that this host lacks.
  if (launcher::count_gpus({}) == 0 || launcher::count_gpus(environment) == 0) return;
  print_lines(fmt::format(
      "warning: this machine has a GPU, but the job runs on the CPU. {} To train on the CPU "
      "without this warning, choose the backend shm or mpi.",
      built_with_nccl() ? fmt::format("CUDA cannot use the GPU, most often since the driver is too "
                                      "old for this build (NCCL {}). Run ./run build on this "
                                      "machine, or compare with nvidia-smi.",
                                      nccl_version())
                        : "This lockstep was built without CUDA. Build it with LOCKSTEP_ENV=cuda, "
                          "or against a LibTorch with CUDA."));
}

struct CpuJob {
  bool one_host;
  bool shares_memory;
  bool has_mpi;
};

void use_cpu_backend(Communicator& communicator, Backend wanted, CpuJob job) {
  const auto refuse = [&](const char* text) {
    communicator.throw_everywhere<std::invalid_argument>(text);
  };
  if (wanted == Backend::nccl) {
    refuse(built_with_nccl()
               ? "the nccl backend needs a GPU, and no rank sees one. Check nvidia-smi and "
                 "CUDA_VISIBLE_DEVICES, or use the backend auto."
               : "this lockstep was built against a LibTorch without CUDA, so it has no nccl "
                 "backend. Build it against one with CUDA, or use the backend auto.");
  }
  if (wanted == Backend::shm && !job.one_host) {
    refuse("the shm backend needs all ranks on one host. Use the backend mpi or auto.");
  }
  // A lone rank moves nothing, so it has no need of the MPI that it asked for.
  const bool alone = communicator.size() == 1 && !job.has_mpi;
  if ((wanted != Backend::mpi && job.one_host) || alone) {
    if (auto shm = job.shares_memory ? make_shm_transport(communicator.channel()) : nullptr) {
      communicator.use(std::move(shm), Backend::shm, c10::kCPU);
      return;
    }
    if (!job.has_mpi) {
      refuse(
          "the ranks have too little shared memory. Enlarge /dev/shm (in Docker, --shm-size=1g), "
          "or start the job with mpirun.");
    }
    if (communicator.rank() == 0) {
      print_lines(
          "warning: too little shared memory, so the ranks use mpi. Enlarge /dev/shm (in Docker, "
          "--shm-size=1g) for the faster shm backend.");
    }
  }
  if (!job.has_mpi) {
    refuse(job.one_host
               ? "the mpi backend needs a start under mpirun, and a lockstep that was built "
                 "with MPI. On one host, use the backend auto, which is faster."
               : "CPU ranks on several hosts need MPI. Start the job with mpirun, from a "
                 "lockstep that was built with MPI.");
  }
  communicator.use(make_mpi_transport(communicator.channel().alarm(), job.one_host), Backend::mpi,
                   c10::kCPU);
}

// A transport can come up without complaint and then deliver zeros, or nothing, or the ranks' parts
// in the wrong order.
void check_known_answers(Communicator& communicator) {
  using Kind = Collective::Kind;
  const int size = communicator.size();
  const int rank = communicator.rank();
  // Rank r has `pattern + r + 1`, and its slice is row r.
  const at::Tensor pattern = at::arange(size * 1024).view({size, -1});
  const at::Tensor sums = pattern * size + size * (size + 1) / 2;
  const at::Tensor gathered = pattern + at::arange(1, size + 1).unsqueeze(1);
  std::string wrong;
  for (const auto& [kind, title, expected] : {std::tuple(Kind::all_reduce, "all_reduce", sums),
                                              {Kind::reduce_scatter, "reduce_scatter", sums[rank]},
                                              {Kind::all_gather, "all_gather", gathered},
                                              {Kind::broadcast, "broadcast", pattern + 1}}) {
    const at::Tensor whole = (pattern + rank + 1).to(communicator.device());
    const at::Tensor input = kind == Kind::all_gather ? whole[rank].clone() : whole;
    const at::Tensor output = kind == Kind::reduce_scatter ? whole[rank].clone() : whole;
    communicator.run({kind, input, output}, {.label = "the start-up check"});
    if (wrong.empty() && !output.cpu().equal(expected)) wrong = title;
  }
  communicator.together([&] {
    if (wrong.empty()) return;
    throw std::runtime_error(
        fmt::format("the {} backend gave a wrong result for {} in the start-up check. With NCCL, "
                    "try NCCL_P2P_DISABLE=1 (and if that helps, turn off ACS or the IOMMU), then "
                    "NCCL_IB_DISABLE=1, then NCCL_ALGO=Ring. With Open MPI, try --mca pml ob1 "
                    "--mca btl self,tcp.",
                    name(communicator.backend()), wrong));
  });
}

// LibTorch seeds each process at random. With rank 0's generators, a program that sets no seed
// still shuffles and draws alike on all ranks.
void share_generators(Communicator& communicator) {
  for (const c10::Device device : {c10::Device(c10::kCPU), communicator.device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    const std::string_view own(static_cast<const char*>(state.data_ptr()), state.nbytes());
    const auto all = communicator.gather(
        {.operation = "sharing the generators"},
        wire::pack(generator.current_seed(), communicator.rank() == 0 ? own : ""));
    const auto [first_seed, first_state] = wire::read<uint64_t, std::string_view>(all[0]);
    std::memcpy(state.data_ptr(), first_state.data(), state.nbytes());
    generator.set_state(state);
    for (const std::string& each : all) {
      if (device.is_cpu() && std::get<0>(wire::read<uint64_t>(each)) != first_seed)
        communicator.seed_from_joining = first_seed;
    }
    if (communicator.device().is_cpu()) return;
  }
}

ProcessGroup join_job(const std::function<GroupOptions()>& configure) {
  if (is_child_of_rank()) {
    throw std::logic_error(
        "init_process_group was called in a forked child of a rank. Start every rank with a "
        "launcher, or fork before joining the job.");
  }
  const Environment environment = launcher::current_environment();
  Launch launch = launcher::detect_launch(environment);
  const Seconds timeout = default_timeout(environment);
  // Processes start at their own pace, whatever time their collectives are given later.
  const Seconds time_to_start = std::max(timeout, Seconds{10});
  const Introduction by_mpi = join_mpi(launch, time_to_start);
  const auto communicator = std::make_shared<Communicator>(
      meet_ranks(launch, by_mpi, variable(environment, "LOCKSTEP_SOCKET_IFNAME"), time_to_start),
      time_to_start);
  ControlChannel& channel = communicator->channel();

  GroupOptions options;
  std::vector<std::string> gpus;
  communicator->together([&] {
    options = configure();
    if (options.timeout && !(options.timeout->count() > 0)) {
      throw std::invalid_argument("the timeout must be positive.");
    }
  });
  if (options.own_gpu_first) {
    const auto all = claim_resources(*communicator, launch, environment, {},
                                     {.backend = options.backend, .configure_process = false});
    launcher::put_own_gpu_first(all[launch.rank], environment);
  }
  communicator->together([&] {
    if (options.backend == Backend::automatic || options.backend == Backend::nccl)
      gpus = visible_gpus();
  });
  channel.watchdog().set_timeout(std::max(options.timeout.value_or(timeout), Seconds{10}));

  const auto ranks = claim_resources(*communicator, launch, environment, gpus, options);
  std::vector<launcher::Placement> placements;
  communicator->together([&] { placements = launcher::place(ranks); });
  const auto [gpu, threads] = placements[launch.rank];
  if (options.configure_process) at::set_num_threads(threads);
  communicator->cores = launcher::share_of_cores(ranks, launch.rank);

  const bool one_host = std::ranges::count(ranks, ranks[0].host, &Resources::host) == launch.size;
  auto exchange = one_host && launch.size > 1 ? make_shm_exchange(channel) : nullptr;
  const bool shares_memory = exchange != nullptr || launch.size == 1;
  if (exchange) channel.use(std::move(exchange));
  if (gpu < 0) {
    if (options.configure_process) launcher::keep_freed_memory(environment);
    use_cpu_backend(*communicator, options.backend, {one_host, shares_memory, by_mpi != nullptr});
  }
  // Before NCCL starts, since the table and its advice help most when that fails.
  if (options.print_table && launch.rank == 0) {
    const Backend backend = gpu < 0 ? communicator->backend() : Backend::nccl;
    print_lines(launcher::placement_table(ranks, placements, name(backend)));
  }
  if (gpu >= 0) {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
    const Interface& own = channel.connections().interface;
    launcher::confine_nccl(own.name, own.is_loopback());
    if (ranks[launch.rank].shares_gpu) launcher::let_nccl_share_a_gpu(launch.rank);
    communicator->use(make_nccl_transport(channel, device), Backend::nccl, device);
  } else if (options.backend == Backend::automatic && launch.rank == 0) {
    warn_of_idle_gpus(environment);
  }
  check_known_answers(*communicator);
  if (launch.size > 1) share_generators(*communicator);
  if (gpu >= 0) close_groups_before_cuda_ends();
  channel.watchdog().set_timeout(options.timeout.value_or(timeout));
  return ProcessGroup(communicator);
}

}  // namespace

std::string versions() {
  return fmt::format("lockstep  {}\nLibTorch  {}\nMPI       {}\nNCCL      {}\n",
                     LOCKSTEP_VERSION_STRING, TORCH_VERSION, mpi_version(), nccl_version());
}

ProcessGroup init_process_group(const std::function<GroupOptions()>& configure) {
  // The options are known only once the ranks have met, and that can fail too.
  const bool is_new = report_uncaught_exceptions();
  return join_job([&] {
    const GroupOptions options = configure();
    if (is_new && !options.configure_process) stop_reporting_uncaught_exceptions();
    return options;
  });
}

ProcessGroup init_process_group(const GroupOptions& options) {
  if (options.configure_process) report_uncaught_exceptions();
  return join_job([&] { return options; });
}

}  // namespace lockstep
