#include <future>
#include <random>

#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/errors.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/core/checkpoint/folder.h>
#include <lockstep/core/checkpoints.h>
#include <lockstep/core/tensors/random_state.h>

namespace lockstep {

using detail::CheckpointFolder;
using detail::Contents;

struct Checkpoints::Impl {
  ProcessGroup group;
  CheckpointFolder folder;
  CheckpointOptions options;
  uint64_t job = 0;
  Scope claim = {};
  std::optional<int64_t> latest = {};
  std::optional<int64_t> protected_step = {};
  std::vector<std::function<void(Archive&)>> tracked = {};
  std::optional<CheckpointFolder::Save> unconfirmed = {};
  std::future<void> writing = {};
  /// A forked child lacks the thread that writes, so it forgets the future without waiting.
  detail::InForkedChild in_child{[this] { std::construct_at(&writing); }};

  // The disk may be slow, and the other ranks may have nothing to do meanwhile.
  void on_disk(std::string_view doing, Site site, const std::function<void()>& work) const {
    const Scope slow =
        group.slow_section(fmt::format("{} {}", doing, folder.path().string()), site);
    group.together(work, site);
  }

  std::optional<std::string> find_damage(int64_t step, Site site) const {
    const Scope slow = group.slow_section("checking " + folder.path_of(step).string(), site);
    const auto own = folder.find_damage(step, group.rank(), group.size());
    for (std::string& damage : group.all_gather(own.value_or(""), site)) {
      if (!damage.empty()) return std::move(damage);
    }
    return {};
  }

  void load(int64_t step, bool ranks_draw_alike) const {
    Contents contents{.rank = group.rank(), .loading = true, .device = group.device()};
    const int ranks = folder.open(step, contents);
    Archive archive(contents);
    for (const auto& transfer : tracked) transfer(archive);
    // A skipped step has to go back to the buffers that were loaded, and not to those before them.
    for (const auto& [number, replica] : contents.replicas.by_number) replica->buffers.remember();
    detail::RandomState random(group.device());
    const bool sees_whole_batch = std::ranges::any_of(
        contents.replicas.by_number, [](auto& each) { return each.second->sees_whole_batch; });
    // Ranks that share their generators go on with rank 0's, on any number of ranks.
    const bool shares = sees_whole_batch || (ranks != group.size() && ranks_draw_alike);
    if (shares) contents.rank = 0;
    if (shares || ranks == group.size()) {
      archive.per_rank(".random", random);
      random.restore();
    } else {
      group.seed_per_rank(at::globalContext().defaultGenerator(at::kCPU).current_seed() + step);
    }
  }
};

Checkpoints::Checkpoints(ProcessGroup group, const std::filesystem::path& folder,
                         CheckpointOptions options, Site site)
    : impl_(new Impl{std::move(group), CheckpointFolder(folder), options}) {
  Impl& self = *impl_;
  std::vector<int64_t> found;
  self.on_disk("opening", site, [&] {
    if (options.keep < 1) throw std::invalid_argument("keep at least one checkpoint.");
    if (self.group.rank() != 0) return;
    std::random_device entropy;
    self.job = std::uniform_int_distribution<uint64_t>()(entropy);
    self.claim = self.folder.claim(self.job);
    found = detail::checkpoint_steps(self.folder.path());
  });
  wire::unpack(self.group.all_gather(wire::pack(self.job, found), site)[0], self.job, found);
  self.on_disk("opening", site, [&] {
    if (self.folder.claimed_by(self.job)) return;
    throw std::invalid_argument(
        fmt::format("{} is not the folder that rank 0 sees. Put it on a file system that all hosts "
                    "share.",
                    folder.string()));
  });
  if (!found.empty()) self.latest = found.front();
}

Checkpoints::~Checkpoints() {
  try {
    if (impl_->writing.valid()) impl_->writing.get();
  } catch (const std::exception& error) {
    report(error);
    detail::note_unthrown_failure();
  }
}

void Checkpoints::add(std::function<void(Archive&)> transfer) {
  impl_->tracked.push_back(std::move(transfer));
}

std::optional<int64_t> Checkpoints::resume(Site site) {
  wait(site);
  Impl& self = *impl_;
  std::vector<int64_t> found;
  if (self.group.rank() == 0) found = detail::checkpoint_steps(self.folder.path());
  wire::unpack(self.group.all_gather(wire::pack(found), site)[0], found);
  if (found.empty()) return {};

  const auto seeds = self.group.all_gather(
      wire::pack(at::globalContext().defaultGenerator(at::kCPU).current_seed()), site);
  const bool draw_alike = std::ranges::count(seeds, seeds[0]) == std::ssize(seeds);
  std::vector<int64_t> damaged;
  for (const int64_t step : found) {
    if (const auto damage = self.find_damage(step, site)) {
      if (self.group.rank() == 0) {
        detail::print_lines(
            fmt::format("warning: the checkpoint of step {} is damaged: {}", step, *damage));
      }
      damaged.push_back(step);
      continue;
    }
    self.on_disk("loading a checkpoint from", site, [&] { self.load(step, draw_alike); });
    self.on_disk("setting damaged checkpoints aside in", site, [&] {
      if (self.group.rank() != 0 || damaged.empty()) return;
      for (const int64_t bad : damaged) self.folder.set_aside(bad);
      detail::print_lines(
          fmt::format("warning: all ranks fall back to the checkpoint of step {}.", step));
    });
    return self.latest = step;
  }
  self.group.communicator().throw_everywhere<std::invalid_argument>(
      fmt::format("every checkpoint in {} is damaged. Restore one, or remove the folder to start "
                  "afresh.",
                  self.folder.path().string()));
}

void Checkpoints::save(int64_t step, Site site) {
  wait(site);
  Impl& self = *impl_;
  self.group.communicator().gather(
      {.operation = fmt::format("saving step {}", step), .site = site});
  if (self.latest == step) return;
  Contents contents{.rank = self.group.rank()};
  self.on_disk("copying the state to be saved in", site, [&] {
    if (step < self.latest.value_or(0)) {
      throw std::invalid_argument(
          fmt::format("cannot save step {} to {}, which has reached step {}. Call resume() first, "
                      "or remove the folder to start afresh.",
                      step, self.folder.path().string(), self.latest.value_or(0)));
    }
    Archive archive(contents);
    for (const auto& transfer : self.tracked) transfer(archive);
    detail::RandomState random(self.group.device());
    archive.per_rank(".random", random);
  });
  contents.replicas.check_before_saving(site);
  contents.parameters.clear();
  self.latest = step;
  const CheckpointFolder::Save save{step, self.job, self.group.size(), self.options.keep,
                                    self.protected_step};
  self.unconfirmed = save;
  // Whichever rank finishes last commits, so no rank waits for another and training goes on.
  self.writing =
      std::async(std::launch::async, [&self, save, contents = std::move(contents)]() mutable {
        // Pruning first frees the room of a checkpoint that is no longer protected.
        if (contents.rank == 0) self.folder.prune(save);
        self.folder.write(save, std::exchange(contents, {}));
        self.folder.commit_if_whole(save);
      });
}

void Checkpoints::protect(std::optional<int64_t> step) { impl_->protected_step = step; }

void Checkpoints::wait(Site site) {
  Impl& self = *impl_;
  if (!self.unconfirmed) return;
  const CheckpointFolder::Save save = *std::exchange(self.unconfirmed, {});
  self.latest.reset();  // A save that failed may be tried again.
  try {
    self.on_disk("writing a checkpoint to", site, [&] { self.writing.get(); });
  } catch (const std::exception&) {
    // The other ranks' files would take the room that the next attempt needs.
    if (self.group.rank() == 0 && !self.group.communicator().over()) self.folder.discard(save);
    throw;
  }
  // On a network file system, each rank may have thought that another was still writing.
  self.on_disk("committing a checkpoint in", site, [&] {
    if (self.group.rank() == 0) self.folder.commit_if_whole(save);
  });
  self.latest = save.step;
}

}  // namespace lockstep
