#include "folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <charconv>
#include <thread>

#include <fmt/format.h>

#include <lockstep/comm/control/fork.h>
#include <lockstep/core/checkpoints.h>
#include <lockstep/io/errors.h>
#include <lockstep/io/json.h>
#include <lockstep/io/safetensors.h>
#include <lockstep/launcher/progress_file.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;

fs::path tensors_file(const fs::path& folder, int rank) {
  return folder / fmt::format("rank-{}.safetensors", rank);
}

fs::path checksum_file(const fs::path& folder, int rank) {
  return folder / fmt::format("rank-{}.xxh3", rank);
}

std::string checksum_text(uint64_t checksum) { return fmt::format("{:016x}\n", checksum); }

int number_in(const io::TensorFile& file, const std::string& key) {
  int number = 0;
  if (const auto found = file.metadata.find(key); found != file.metadata.end()) {
    std::from_chars(found->second.data(), found->second.data() + found->second.size(), number);
  }
  return number;
}

void check_file(const fs::path& folder, int rank) {
  const io::InputFile file(tensors_file(folder, rank));
  if (io::InputFile(checksum_file(folder, rank)).read_all(64) != checksum_text(file.checksum())) {
    file.refuse("its checksum is wrong.");
  }
}

// The ranks of a job that was killed take a moment to go.
bool lock_soon(int fd) {
  for (int attempt = 0; attempt < 40; ++attempt) {
    // A file system without locks has to do without.
    if (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return false;
}

}  // namespace

std::string checkpoint_name(int64_t step) { return fmt::format("step-{:08}", step); }

std::vector<int64_t> checkpoint_steps(const fs::path& folder) {
  const auto watched = io::watch(io::Access::read, folder);
  std::vector<int64_t> steps;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    int64_t step = -1;
    if (name.starts_with("step-")) std::from_chars(&name[5], name.data() + name.size(), step);
    if (step >= 0 && checkpoint_name(step) == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

fs::path CheckpointFolder::path_of(int64_t step) const { return path_ / checkpoint_name(step); }

fs::path CheckpointFolder::unfinished(int64_t step, uint64_t job) const {
  return fmt::format("{}.{:x}.partial", path_of(step).string(), job);
}

Scope CheckpointFolder::claim(uint64_t job) const {
  io::create_folder(path_);
  const auto watched = io::watch(io::Access::write, path_);
  const int fd = ::open((path_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (fd < 0) {
    const int error = errno;
    const std::string fault =
        fmt::format("cannot write to {}: {}. ", path_.string(), std::strerror(error));
    if (io::is_fault_of_path(error)) throw std::invalid_argument(fault + "Choose another folder.");
    throw std::runtime_error(fault + "Check the disk, and run the same command again.");
  }
  // A forked child that outlives a killed job must not keep the restart out.
  Scope lock = std::make_shared<UninheritedFile>(fd);
  if (!lock_soon(fd)) {
    throw std::invalid_argument(fmt::format(
        "another job is using {}. Wait for it to end, or choose another folder.", path_.string()));
  }
  for (const auto& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-") && name.ends_with(".partial")) io::remove_tree(entry.path());
  }
  io::write_file(path_ / "job", checksum_text(job));
  return lock;
}

bool CheckpointFolder::claimed_by(uint64_t job) const {
  // Listing the folder makes NFS look again.
  const auto watched = io::watch(io::Access::read, path_);
  std::error_code missing;
  const fs::directory_iterator refresh(path_, missing);
  return io::is_there(path_ / "job") &&
         io::InputFile(path_ / "job").read_all(64) == checksum_text(job);
}

void CheckpointFolder::write(const Save& save, const Contents& contents) const {
  const int rank = contents.rank;
  const fs::path folder = unfinished(save.step, save.job);
  {
    const auto watched = io::watch(io::Access::write, folder);
    std::error_code raced;  // Any real fault shows when the file is opened.
    fs::create_directory(folder, raced);
  }
  std::map<std::string, at::Tensor> tensors;
  io::Json runs = io::Json::object();
  for (const auto& [key, part] : contents.snapshot) {
    tensors.emplace(key, part.values);
    if (!part.begin) continue;
    runs[key] = {{"begin", *part.begin}, {"shape", part.sizes}, {"strides", part.strides}};
  }
  io::Metadata metadata{{"lockstep_checkpoint", std::to_string(kFormat)},
                        {"ranks", std::to_string(save.ranks)},
                        {"runs", io::to_text(runs)}};
  if (!contents.on_gpu.empty()) metadata["on_gpu"] = io::to_text(io::Json(contents.on_gpu));
  io::SafetensorsWriter writer(tensors_file(folder, rank), tensors, metadata);
  for (const auto& [key, tensor] : tensors) writer.append(tensor);
  io::write_file(checksum_file(folder, rank), checksum_text(writer.commit()));
}

void CheckpointFolder::commit_if_whole(const Save& save) const {
  const fs::path folder = unfinished(save.step, save.job);
  const auto watched = io::watch(io::Access::write, folder);
  std::error_code error;
  for (int rank = 0; rank < save.ranks; ++rank) {
    if (!fs::exists(checksum_file(folder, rank), error)) return;
  }
  fs::rename(folder, path_of(save.step), error);
  if (error == std::errc::no_such_file_or_directory) return;  // Another rank was faster.
  if (error) throw fs::filesystem_error("cannot commit a checkpoint", folder, error);
  io::sync_folder(path_);
  launcher::note_progress();
  prune(save);
}

void CheckpointFolder::discard(const Save& save) const {
  io::remove_tree(unfinished(save.step, save.job));
}

void CheckpointFolder::prune(const Save& save) const {
  const auto watched = io::watch(io::Access::write, path_);
  const std::vector<int64_t> all = checkpoint_steps(path_);
  std::error_code error;
  for (size_t index = save.keep; index < all.size(); ++index) {
    if (all[index] == save.protected_step) continue;
    // Renamed first, so that a kill never leaves half a checkpoint under a real name.
    fs::rename(path_of(all[index]), unfinished(all[index], save.job), error);
    io::remove_tree(unfinished(all[index], save.job));
  }
}

std::optional<std::string> CheckpointFolder::find_damage(int64_t step, int reader,
                                                         int readers) const {
  try {
    if (reader == 0) check_file(path_of(step), 0);
    const int ranks = number_in(io::open_safetensors(tensors_file(path_of(step), 0)), "ranks");
    for (int rank = reader > 0 ? reader : readers; rank < ranks; rank += readers) {
      check_file(path_of(step), rank);
    }
    return {};
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

void CheckpointFolder::set_aside(int64_t step) const {
  const fs::path target = path_of(step).concat(".damaged");
  io::remove_tree(target);
  fs::rename(path_of(step), target);
}

int CheckpointFolder::open(int64_t step, Contents& contents) const {
  int ranks = 1;
  for (int rank = 0; rank < ranks; ++rank) {
    io::TensorFile file = io::open_safetensors(tensors_file(path_of(step), rank));
    if (const int format = number_in(file, "lockstep_checkpoint"); format != kFormat) {
      throw std::invalid_argument(
          fmt::format("{} has format {}, and this lockstep reads format {}. Use a newer lockstep.",
                      path_of(step).string(), format, kFormat));
    }
    ranks = number_in(file, "ranks");
    const io::Json runs = io::parse_json(file.metadata.at("runs"));
    if (file.metadata.contains("on_gpu")) {
      contents.on_gpu.merge(
          io::parse_json(file.metadata.at("on_gpu")).get<std::set<std::string>>());
    }
    for (auto& [key, stored] : file.tensors) {
      TensorShard place;
      if (const auto run = runs.find(key); run != runs.end()) {
        place = {{}, run->at("begin").get<int64_t>(), run->at("shape"), run->at("strides")};
      }
      contents.pieces[key].push_back({std::move(stored), std::move(place)});
    }
  }
  return ranks;
}

}  // namespace lockstep::detail
