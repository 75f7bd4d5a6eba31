#include "cache_entry.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include <fmt/format.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/data/random.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/helper.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestSummary = 1 << 20;
constexpr const char* kSummary = "summary.json";
constexpr const char* kEntryPrefix = "chats-";

fs::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"LOCKSTEP_CACHE", ""},
                                        {"XDG_CACHE_HOME", "lockstep"},
                                        {"HOME", ".cache/lockstep"}}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
      return fs::absolute(value) / below;
  }
  throw std::invalid_argument(
      "there is no place for the tokenized chats. Set LOCKSTEP_CACHE to a folder.");
}

// Returns false for what is not a folder of this user's, or cannot be closed to the others.
bool make_private(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() &&
         ((status.st_mode & ACCESSPERMS) == S_IRWXU || chmod(folder.c_str(), S_IRWXU) == 0);
}

bool is_partial(const fs::path& file) { return file.extension().native().starts_with(".part"); }

void remove_partial_files(const fs::path& folder) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (is_partial(entry)) fs::remove(entry, error);
  }
}

}  // namespace

// Users who share a cache cannot share an entry.
CacheEntry::CacheEntry(uint64_t key)
    : folder_(cache_folder() /
              fmt::format("{}{:016x}", kEntryPrefix, data::mix_seeds({key, geteuid()}))) {
  const auto watched = io::watch(io::Access::write, folder_);
  const fs::path cache = folder_.parent_path();
  std::error_code error;
  fs::create_directories(cache.parent_path(), error);
  for (const fs::path& folder : {cache, folder_}) {
    if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      refuse(std::generic_category().message(errno));
  }
  if (!make_private(folder_)) refuse("it cannot be closed to other users");
  for (const auto& entry : fs::directory_iterator(cache, error)) {
    if (entry.path().filename().native().starts_with(kEntryPrefix)) make_private(entry);
  }
}

void CacheEntry::refuse(const std::string& cause) const {
  throw std::invalid_argument(
      fmt::format("cannot write the cache of tokenized chats in {}: {}. Make room there, or set "
                  "LOCKSTEP_CACHE to another folder.",
                  folder_.string(), cause));
}

// It covers the folder's path, since the ids name their images by it.
uint64_t CacheEntry::checksum(const io::Json& summary) const {
  uint64_t sum = io::checksum(io::to_text(summary), io::checksum(folder_.native()));
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (name == kSummary || name == "lock" || name.starts_with("fault") || is_partial(entry))
      continue;
    stop_if_signalled();
    sum += io::checksum(name, io::InputFile(entry).checksum());
  }
  return sum;
}

std::optional<io::Json> CacheEntry::intact_summary() const {
  try {
    io::Json stored = io::parse_json(io::InputFile(folder_ / kSummary).read_all(kLongestSummary));
    if (stored.at("checksum") == checksum(stored.at("summary")))
      return std::move(stored["summary"]);
    return {};
  } catch (const std::invalid_argument&) {
    return {};
  } catch (const io::Json::exception&) {
    return {};
  }
}

void CacheEntry::write(const fs::path& file, const std::string& text) const {
  try {
    io::write_file(file, text);
  } catch (const std::runtime_error& error) {
    const std::string_view said = error.what();
    refuse(std::string(said.substr(0, said.rfind(". "))));
  }
  chmod(file.c_str(), S_IRUSR | S_IWUSR);
}

std::optional<io::Json> CacheEntry::open(
    const std::string& rules, const std::function<std::optional<io::Json>()>& fill) const {
  if (auto summary = intact_summary()) return summary;
  const int lock = ::open((folder_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (lock < 0) refuse(std::generic_category().message(errno));
  const Scope unlock(nullptr, [lock](void*) { close(lock); });
  bool has_waited = false;
  for (; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; has_waited = true) {
    stop_if_signalled();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (auto summary = intact_summary()) return summary;
  // The ranks that waited need not each find the same fault again.
  const fs::path fault = folder_ / fmt::format("fault-{:x}", io::checksum(rules));
  if (has_waited && io::is_there(fault))
    throw std::invalid_argument(io::InputFile(fault).read_all(kLongestSummary));
  fs::remove(fault);

  std::optional<io::Json> summary;
  try {
    const Scope tidy(nullptr, [this](void*) { remove_partial_files(folder_); });
    summary = fill();
  } catch (const std::invalid_argument& error) {
    write(fault, error.what());
    throw;
  }
  if (summary)
    write(folder_ / kSummary,
          io::to_text(io::Json{{"summary", *summary}, {"checksum", checksum(*summary)}}));
  return summary;
}

}  // namespace lockstep::trainer::language
