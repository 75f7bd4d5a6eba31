#include "chats.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fmt/format.h>

#include <lockstep/data/random.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/model_folder.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestSummary = 1 << 20;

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

// All that the ids depend on.
uint64_t cache_key(const fs::path& chats, const fs::path& tokenizer, const io::Json& settings) {
  std::set<fs::path> files;
  for (const auto& entry : fs::directory_iterator(Helper::folder())) {
    if (entry.path().extension() == ".py") files.insert(entry);
  }
  uint64_t key = io::checksum(io::to_text(settings), io::InputFile(chats).checksum());
  for (const fs::path& file : files) key = data::mix_seeds({key, io::InputFile(file).checksum()});
  for (const char* name : kTokenizerFiles)
    key = data::mix_seeds(
        {key, io::is_there(tokenizer / name) ? io::InputFile(tokenizer / name).checksum() : 0});
  return key;
}

}  // namespace

TokenizedChats tokenize_chats(Context& context, Helper& helper, const fs::path& chats,
                              const fs::path& tokenizer, io::Json settings) {
  const fs::path folder =
      cache_folder() / fmt::format("chats-{:016x}", cache_key(chats, tokenizer, settings));
  const fs::path summary = folder / "summary.json";
  if (!io::is_there(summary)) {
    const Scope slow = context.group().slow_section("tokenizing " + chats.string());
    io::create_folder(folder);
    const int lock = open((folder / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0)
      throw std::invalid_argument(fmt::format(
          "cannot write in {}. Set LOCKSTEP_CACHE to another folder.", folder.string()));
    const Scope unlock(nullptr, [lock](void*) { close(lock); });
    const bool waits = flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (waits) flock(lock, LOCK_EX);
    // The ranks that waited need not each find the same fault again.
    if (waits && io::is_there(folder / "fault"))
      throw std::invalid_argument(io::InputFile(folder / "fault").read_all(kLongestSummary));
    fs::remove(folder / "fault");
    if (!io::is_there(summary)) {
      settings.update({{"source", chats}, {"folder", folder}, {"tokenizer", tokenizer}});
      try {
        io::write_file(summary, io::to_text(helper.call("tokenize_file", settings)));
      } catch (const std::invalid_argument& fault) {
        io::write_file(folder / "fault", fault.what());
        throw;
      }
    }
  }
  const io::Json result = io::parse_json(io::InputFile(summary).read_all(kLongestSummary));
  for (const io::Json& note : result["notes"])
    context.note(fmt::format("{}: {}", chats.string(), note.get<std::string>()));
  return {folder / "ids.jsonl", result["end_tokens"]};
}

}  // namespace lockstep::trainer::language
