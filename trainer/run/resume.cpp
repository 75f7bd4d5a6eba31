#include "resume.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/run/parameters.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

// Weights may be vast, so pieces from all over each file stand for it.
uint64_t sampled_checksum(const fs::path& path) {
  constexpr uint64_t kPieces = 256;
  constexpr uint64_t kPiece = 4096;
  const auto watched = io::watch(io::Access::read, path);
  uint64_t sum = 0;
  if (io::type_of(path) == std::filesystem::file_type::directory) {
    for (const auto& entry : fs::directory_iterator(path)) {
      if (entry.path().extension() == ".safetensors") sum += sampled_checksum(entry.path());
    }
    return sum;
  }
  const io::InputFile file(path);
  for (uint64_t at = 0; at < file.size(); at += std::max(file.size() / kPieces, kPiece))
    sum = io::checksum(file.read(at, std::min(kPiece, file.size() - at)), sum);
  return sum;
}

// Saves `now`, or returns what was saved. Both pass through JSON, which mends bytes that are no
// UTF-8.
KeyTexts transfer(Archive& archive, const std::string& name, KeyTexts& now) {
  std::string text = io::to_text(io::Json(now));
  now = io::parse_json(text).get<KeyTexts>();
  archive.field(name, text);
  return io::parse_json(text).get<KeyTexts>();
}

}  // namespace

ResumeCheck::ResumeCheck(Run& run)
    : run_(run),
      settings_(run.config().all()),
      contents_(run.data_facts()),
      base_(std::make_shared<std::map<std::string, uint64_t>>()) {
  settings_.erase("output");
  run.on_rank_zero([&] {
    const auto& weights = run.settings.model.weights;
    const uint64_t sum = weights && io::is_there(*weights) ? sampled_checksum(*weights) : 0;
    if (sum != 0) contents_["model.weights"] = fmt::format("checksum {:x}", sum);
  });
  if (run.task->adapters.empty()) return;
  run.weights = [base = base_, weights = run.weights, adapters = run.task->adapters,
                 dtype = run.dtype()](const std::string& name) {
    at::Tensor value = weights(name);
    if (!value.defined() || !value.is_floating_point() || matches_any(adapters, name)) return value;
    value = value.to(dtype).contiguous();
    (*base)[name] = io::checksum({static_cast<const char*>(value.data_ptr()), value.nbytes()},
                                 io::checksum(name));
    return value;
  };
}

// With full sharding, each rank has read only some of the tensors.
void ResumeCheck::gather_base_checksums() {
  if (run_.task->adapters.empty()) return;
  for (const std::string& text : run_.group().all_gather(io::to_text(io::Json(*base_))))
    base_->merge(io::parse_json(text).get<std::map<std::string, uint64_t>>());
}

void ResumeCheck::checkpoint(Archive& archive) {
  check_fixed_keys(archive);
  check_base_model(archive);
  if (!archive.loading() || archive.has("settings")) compare_settings(archive);
}

void ResumeCheck::check_fixed_keys(Archive& archive) {
  KeyTexts now = run_.config().fixed();
  now["data.train"] = fmt::format("{} samples", run_.task->train->size());
  KeyTexts then = transfer(archive, "config", now);
  // The size is all that a checkpoint of lockstep 0.1 knows of the data.
  if (then["data.train"] != now["data.train"] && !archive.has("settings"))
    changes_.push_back({0, "data.train", then["data.train"], now["data.train"]});
  then.erase("data.train");
  // Another model changes its own keys too, and the name is the one to speak of.
  for (const std::string key : {"task", "model.name"}) refuse_change(key, now[key], then[key]);
  for (const auto& [key, value] : then) {
    if (now.contains(key)) refuse_change(key, now[key], value);
  }
}

void ResumeCheck::refuse_change(const std::string& key, const std::string& now,
                                const std::string& then) const {
  if (now == then) return;
  run_.config().refuse(
      key, fmt::format("it is {}, but the run in {} has {}. Change it back to resume, or "
                       "choose another output to start afresh.",
                       now, run_.settings.output.string(), then));
}

void ResumeCheck::check_base_model(Archive& archive) const {
  if (archive.loading() ? !archive.has("base") : base_->empty()) return;
  int64_t now = 0;
  for (const auto& [name, checksum] : *base_) now ^= static_cast<int64_t>(checksum);
  int64_t then = now;
  archive.field("base", then);
  if (then == now) return;
  run_.config().refuse(
      "model.weights",
      fmt::format("the adapters in {} were trained on another base model. Name that model "
                  "to resume, or choose another output to start afresh.",
                  run_.settings.output.string()));
}

void ResumeCheck::compare_settings(Archive& archive) {
  const KeyTexts settings = transfer(archive, "settings", settings_);
  const KeyTexts contents = transfer(archive, "contents", contents_);
  if (!archive.loading()) return;
  for (const auto& [key, then] : settings) {
    if (!settings_.contains(key)) continue;
    const bool both_known = contents.contains(key) && contents_.contains(key);
    if (both_known && contents.at(key) != contents_[key]) {
      changes_.push_back({0, key, fmt::format("{} ({})", then, contents.at(key)),
                          fmt::format("{} ({})", settings_[key], contents_[key])});
    } else if (then != settings_[key]) {
      changes_.push_back({0, key, then, settings_[key]});
    } else if (contents.contains(key)) {
      contents_.emplace(key, contents.at(key));  // Unused weights may be gone for now.
    }
  }
}

std::string describe(const Change& change) {
  return fmt::format("{} from {} to {}", change.key, change.from, change.to);
}

}  // namespace lockstep::trainer
