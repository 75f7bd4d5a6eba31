#include "chats.h"

#include <sys/stat.h>

#include <fmt/format.h>

#include <lockstep/data/random.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/language/cache_entry.h>
#include <lockstep/trainer/tasks/language/model_folder.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

// How often the work starts again because a file was saved in the meantime.
constexpr int kMostTries = 3;

// Any write changes it, even one that is undone later.
uint64_t stamp_of(const fs::path& file) {
  struct stat status{};
  stat(file.c_str(), &status);
  return data::mix_seeds({status.st_ino, static_cast<uint64_t>(status.st_ctim.tv_sec),
                          static_cast<uint64_t>(status.st_ctim.tv_nsec)});
}

// The state of all that the ids depend on.
struct Inputs {
  explicit Inputs(const Chats& chats)
      : source_stamp(stamp_of(chats.source)),
        source_checksum(io::InputFile(chats.source).checksum()),
        key(io::checksum(io::to_text(chats.settings), source_checksum)) {
    add_all(Helper::folder(), ".py");
    add_all(chats.tokenizer / kNamedTemplates, ".jinja");
    for (const char* name : kTokenizerFiles) {
      if (io::is_there(chats.tokenizer / name)) add(chats.tokenizer / name);
    }
    // transformers may choose the tokenizer's class by these.
    if (io::is_there(chats.tokenizer / "config.json")) {
      const io::Json config = io::read_json_object(chats.tokenizer / "config.json");
      for (const char* name : {"model_type", "tokenizer_class"})
        key = io::checksum(io::to_text(config.value(name, io::Json())), key);
    }
  }

  void add(const fs::path& file) {
    tokenizer_stamp = data::mix_seeds({tokenizer_stamp, stamp_of(file)});
    key = io::checksum(file.filename().native(),
                       data::mix_seeds({key, io::InputFile(file).checksum()}));
  }

  void add_all(const fs::path& folder, const std::string& extension) {
    if (!io::is_there(folder)) return;
    for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(folder), {})) {
      if (file.extension() == extension) add(file);
    }
  }

  bool operator==(const Inputs&) const = default;

  uint64_t source_stamp;
  uint64_t source_checksum;
  uint64_t key;
  uint64_t tokenizer_stamp = 0;
};

// The helper's summary, or nothing if the inputs have changed while it read them.
std::optional<io::Json> fill(const CacheEntry& entry, Helper& helper, const Chats& chats,
                             const Inputs& inputs) {
  io::Json arguments = chats.settings;
  arguments.update({{"source", chats.source},
                    {"folder", entry.folder()},
                    {"tokenizer", chats.tokenizer},
                    {"version", inputs.tokenizer_stamp}});
  io::Json summary = helper.call("tokenize_file", arguments, /*limit=*/{}, chats.check);
  if (summary.contains("cannot_write")) entry.refuse(summary["cannot_write"].get<std::string>());
  if (Inputs(chats) != inputs) return {};
  return summary;
}

}  // namespace

TokenizedChats tokenize_chats(Context& context, Helper& helper, const Chats& chats) {
  const Scope slow = context.group().slow_section("tokenizing " + chats.source.string());
  for (int tries = 0; tries < kMostTries; ++tries) {
    const Inputs inputs(chats);
    const CacheEntry entry(inputs.key);
    const std::optional<io::Json> summary =
        entry.open(chats.rules, [&] { return fill(entry, helper, chats, inputs); });
    if (!summary) continue;
    for (const io::Json& note : summary->at("notes"))
      context.note(fmt::format("{}: {}", chats.source.string(), note.get<std::string>()));
    return {entry.folder() / "ids.jsonl", summary->at("end_tokens"), inputs.source_checksum};
  }
  throw std::invalid_argument(
      fmt::format("{}: it or the tokenizer keeps changing while it is read. Wait until it is "
                  "complete, or name a copy.",
                  chats.source.string()));
}

}  // namespace lockstep::trainer::language
