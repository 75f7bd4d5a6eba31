#include "resume.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>
#include <lockstep/trainer/run/parameters.h>
#include <lockstep/trainer/run/samples.h>
#include <lockstep/trainer/run/split.h>

namespace lockstep::trainer {
namespace {

// Checkpoints of earlier releases identify the starting weights only by this checksum.
uint64_t checksum_of_starting_weights(const std::filesystem::path& path) {
  if (io::type_of(path) != std::filesystem::file_type::directory) return sampled_checksum(path);
  const auto watched = io::watch(io::Access::read, path);
  uint64_t sum = 0;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (entry.path().extension() == ".safetensors") sum += checksum_of_starting_weights(entry);
  }
  return sum;
}

KeyTexts fingerprints_by_key(const RunContext& run) {
  constexpr int64_t kMostSampleFiles = 1 << 14;
  std::map<std::string, Paths> files = run.further_files();
  for (const auto& [key, dataset] :
       {std::pair{"data.train", run.task->train}, std::pair{"data.val", run.task->val}}) {
    if (dataset)
      std::ranges::move(files_of(*dataset, kMostSampleFiles), std::back_inserter(files[key]));
  }
  // The names within a folder are part of its contents.
  std::map<std::string, uint64_t> names;
  for (const auto& [key, paths] : run.config().named_paths()) {
    // A folder of samples may hold logs and notes too, which are no part of the data.
    const bool knows_samples = run.data_facts().contains(key) && !files[key].empty();
    for (const std::filesystem::path& path : paths) {
      if (knows_samples && io::type_of(path) == std::filesystem::file_type::directory) continue;
      for (const std::filesystem::path& file : files_under(path, run.settings.output)) {
        names[key] = io::checksum(file.lexically_relative(path).native(), names[key]);
        files[key].push_back(file);
      }
    }
  }
  KeyTexts fingerprints;
  for (const auto& [key, paths] : files) {
    if (!paths.empty())
      fingerprints[key] = fmt::format("fingerprint {:x}", fingerprint_of(paths) ^ names[key]);
  }
  return fingerprints;
}

uint64_t checksum_of_tensor(const std::string& name, const at::Tensor& contiguous) {
  return io::checksum({static_cast<const char*>(contiguous.data_ptr()), contiguous.nbytes()},
                      io::checksum(name));
}

// Saves `now`, or returns what was saved. Both pass through JSON, which mends bytes that are no
// UTF-8.
KeyTexts transfer(Archive& archive, const std::string& name, KeyTexts& now) {
  if (archive.loading() && !archive.has(name)) return {};
  std::string text = io::to_text(io::Json(now));
  now = io::parse_json(text).get<KeyTexts>();
  archive.field(name, text);
  return io::parse_json(text).get<KeyTexts>();
}

// Saves the checksums, or compares them with the saved ones if there are any.
std::optional<bool> are_the_same(Archive& archive, const std::string& name,
                                 const std::map<std::string, uint64_t>& checksums) {
  if (archive.loading() ? !archive.has(name) : checksums.empty()) return {};
  int64_t now = 0;
  for (const auto& [tensor, checksum] : checksums) now ^= static_cast<int64_t>(checksum);
  int64_t then = now;
  archive.field(name, then);
  return then == now;
}

}  // namespace

ResumeCheck::ResumeCheck(RunContext& run)
    : run_(run), settings_(run.config().settled()), contents_(run.data_facts()) {
  settings_.erase("output");
  KeyTexts first = run.job.stored_run ? run.job.stored_run->settings : KeyTexts();
  first.insert(settings_.begin(), settings_.end());
  origin_ = StoredRun::origin(first, run.config().saved()[kHeldOut]);
  run.on_rank_zero([&] {
    const auto& weights = run.settings.model.weights;
    const bool is_there = weights && io::is_there(*weights);
    if (const uint64_t sum = is_there ? checksum_of_starting_weights(*weights) : 0; sum != 0)
      contents_["model.weights"] = fmt::format("checksum {:x}", sum);
    files_ = fingerprints_by_key(run);
  });
  for (KeyTexts* texts : {&contents_, &files_})
    *texts = io::parse_json(run.group().all_gather(io::to_text(io::Json(*texts)))[0]);

  if (nn::Weights& reference = run.task->reference_weights) {
    reference = [checksums = reference_, weights = reference](const std::string& name) {
      at::Tensor value = weights(name);
      if (value.defined()) (*checksums)[name] = checksum_of_tensor(name, value.cpu().contiguous());
      return value;
    };
  }
  if (run.task->adapters.empty()) return;
  run.weights = [base = base_, weights = run.weights, adapters = run.task->adapters,
                 dtype = run.dtype()](const std::string& name) {
    at::Tensor value = weights(name);
    if (!value.defined() || !value.is_floating_point() || matches_any(adapters, name)) return value;
    value = value.to(dtype).contiguous();
    (*base)[name] = checksum_of_tensor(name, value);
    return value;
  };
}

// With full sharding, each rank has read only some of the tensors.
void ResumeCheck::gather_base_checksums() {
  for (Checksums* checksums : {base_.get(), reference_.get()}) {
    for (const std::string& text : run_.group().all_gather(io::to_text(io::Json(*checksums))))
      checksums->merge(io::parse_json(text).get<Checksums>());
  }
}

void ResumeCheck::checkpoint(Archive& archive) {
  if (!archive.loading()) archive.field("origin", origin_);
  if (archive.loading() && !run_.job.stored_run) {
    throw std::invalid_argument(
        fmt::format("the checkpoints in {} are not those of an earlier run of the trainer. Choose "
                    "another output, or if another job has just written them, start again.",
                    run_.settings.output.string()));
  }
  compare_settings(archive);
  check_frozen_models(archive);
}

void ResumeCheck::compare_settings(Archive& archive) {
  const KeyTexts settings = transfer(archive, "settings", settings_);
  const KeyTexts contents = transfer(archive, "contents", contents_);
  const KeyTexts files = transfer(archive, "files", files_);
  if (!archive.loading()) return;
  if (settings.empty()) {
    // The size is all that a checkpoint of lockstep 0.1 knows of the data.
    const std::string& then = run_.job.stored_run->data_facts.at("data.train");
    const std::string now = fmt::format("{} samples", run_.task->train->size());
    if (then != now) changes_.push_back({0, "data.train", then, now});
  }
  for (const auto& [key, then] : settings) {
    if (!settings_.contains(key)) continue;
    // Earlier releases did not record what a task had filled in.
    const bool is_still_unset = then == kUnset && run_.config().all().at(key) == kUnset;
    Change change{0, key, then, is_still_unset ? then : settings_[key]};
    bool was_compared = false;
    bool differs = false;
    for (const auto& [before, now] :
         {std::pair{&contents, &contents_}, std::pair{&files, &files_}}) {
      if (!before->contains(key) || differs) continue;
      if (!now->contains(key)) {
        // A file that this job does not read may be absent, so its stored fingerprint is carried
        // over.
        if (then == settings_[key]) now->emplace(key, before->at(key));
        continue;
      }
      was_compared = true;
      differs = before->at(key) != now->at(key);
      if (!differs) continue;
      change.from += fmt::format(" ({})", before->at(key));
      change.to += fmt::format(" ({})", now->at(key));
      has_other_starting_weights_ |= key == "model.weights" && now == &contents_;
    }
    if (change.from == change.to) continue;
    changes_.push_back(change);
    const bool has_moved = was_compared && !differs && run_.config().is_path(key);
    const bool is_unused = key == "model.weights" && run_.weights_path().empty();
    if (!has_moved && !is_unused) run_.count_as_changed(key);
  }
}

void ResumeCheck::check_frozen_models(Archive& archive) const {
  const auto refuse = [&](const char* what) {
    run_.config().refuse(
        "model.weights",
        fmt::format("the run in {} was trained {}. Name that model to resume, or choose another "
                    "output to start afresh.",
                    run_.settings.output.string(), what));
  };
  if (!are_the_same(archive, "base", *base_).value_or(true)) refuse("on another base model");
  // A run may have had no reference so far, or a release that did not record it.
  if (!reference_->empty() &&
      !are_the_same(archive, "reference", *reference_).value_or(!has_other_starting_weights_))
    refuse("against another reference model");
}

std::string describe(const Change& change) {
  return fmt::format("{} from {} to {}", change.key, change.from, change.to);
}

}  // namespace lockstep::trainer
