#include "generations.h"

#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <ranges>

#include <fmt/format.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

// It covers what the model sees, so a change to the template or an image counts too.
uint64_t checksum_of_prompts(const Tokens& prompts, uint64_t sum) {
  for (int64_t index = 0; index < prompts.size(); ++index) {
    const auto& row = prompts.row(index);
    const auto& tokens = row.sides[0].tokens;
    sum = io::checksum(
        {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(tokens[0])},
        sum + row.line);
    for (const fs::path& image : row.images) {
      if (io::is_there(image)) sum = data::mix_seeds({sum, io::InputFile(image).checksum()});
    }
  }
  return sum;
}

}  // namespace

Generations::Generations(Context& context, const TextData& data, const std::string& job)
    : context_(context),
      data_(data),
      path_(context.config().get<fs::path>("output") / "generations.jsonl") {
  const Scope slow = context.group().slow_section("reading " + path_.string());
  const fs::path state = fs::path(path_).replace_extension(".json");
  const std::string expected = fmt::format("{{\"fingerprint\": \"{:x}\"}}\n",
                                           checksum_of_prompts(*data.val, io::checksum(job)));
  std::error_code absent;
  if (fs::equivalent(path_, context.val_path(), absent))
    context.config().refuse("output", "the answers would replace data.val. Choose another output.");
  io::create_folder(path_.parent_path());
  open_file();
  const bool is_same_job =
      io::is_there(state) && io::InputFile(state).read_all(1 << 20) == expected;
  if (!is_same_job || !find_end()) {
    if (fs::file_size(path_) > 0) move_aside();
    io::write_file(state, expected);
  }
  resumed_at_ = next_sample_;
  if (lines_ > 0) context.note(fmt::format("Resuming after {} completions.", lines_));
}

void Generations::open_file() {
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (!file_) {
    context_.config().refuse("output", fmt::format("cannot write {}: {}. Choose another output.",
                                                   path_.string(), std::strerror(errno)));
  }
  if (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    context_.config().refuse(
        "output", fmt::format("another job is writing {}. Choose another output.", path_.string()));
  }
}

// Cuts off a line that was left half written. Returns false for a file that was edited.
bool Generations::find_end() {
  const auto watched = io::watch(io::Access::read, path_);
  std::ifstream stream(path_);
  const Tokens& prompts = *data_.val;
  uint64_t bytes = 0;
  int64_t lines = 0;
  int64_t sample = 0;
  for (std::string text; std::getline(stream, text) && !stream.eof(); bytes += text.size() + 1) {
    const io::Json answer = io::Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!answer.contains("line")) return false;
    // Only a prompt that could not be read is left out.
    if (context_.config().get<int64_t>("data.skip_unreadable") > 0) {
      while (sample < prompts.size() && answer["line"] != prompts.row(sample).line) ++sample;
    }
    if (sample == prompts.size() || answer["line"] != prompts.row(sample++).line) return false;
    ++lines;
  }
  if (!stream.eof()) return false;
  fs::resize_file(path_, bytes);
  std::tie(lines_, next_sample_) = std::pair(lines, sample);
  return true;
}

void Generations::move_aside() {
  fs::path earlier = path_;
  for (int number = 1; io::is_there(earlier); ++number)
    earlier.replace_filename(fmt::format("generations-earlier-{}.jsonl", number));
  fs::rename(path_, earlier);
  open_file();
  context_.note(
      fmt::format("The earlier answers are not those of these weights, prompts and settings. They "
                  "are now in {}.",
                  earlier.string()));
}

void Generations::append(const Completions& completions) {
  const auto ids = std::views::values(completions);
  const std::vector<std::string> texts = data_.decode({ids.begin(), ids.end()}, data_.is_text());
  std::string lines;
  auto text = texts.begin();
  for (const auto& [index, completion] : completions) {
    io::Json line{{"line", data_.val->row(index).line}, {"completion_ids", completion}};
    if (data_.is_text()) line["completion"] = *text++;
    lines += io::to_text(line) + '\n';
  }
  const auto watched = io::watch(io::Access::write, path_);
  if (std::fwrite(lines.data(), 1, lines.size(), file_.get()) != lines.size() ||
      std::fflush(file_.get()) != 0 || fdatasync(fileno(file_.get())) != 0) {
    throw std::runtime_error(
        fmt::format("cannot write {}: {}. The same command goes on from there.", path_.string(),
                    std::strerror(errno)));
  }
  lines_ += std::ssize(completions);
  next_sample_ = completions.rbegin()->first + 1;
  report_progress();
}

void Generations::report_progress() {
  const Clock::time_point now = Clock::now();
  const int64_t left = data_.val->size() - next_sample_;
  if (now < next_report_ || left == 0) return;
  next_report_ = now + std::chrono::seconds(5);
  const int64_t seconds =
      std::llround(std::chrono::duration<double>(now - began_).count() * static_cast<double>(left) /
                   static_cast<double>(next_sample_ - resumed_at_));
  context_.note(fmt::format("{}/{} prompts  {}:{:02}:{:02} left", next_sample_, data_.val->size(),
                            seconds / 3600, seconds / 60 % 60, seconds % 60));
}

std::string Generations::summary() const {
  return fmt::format("Wrote {} completions to {}.", lines_, path_.string());
}

}  // namespace lockstep::trainer::language
