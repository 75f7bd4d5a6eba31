#include "split.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/json.h>
#include <lockstep/trainer/run/fingerprint.h>

namespace lockstep::trainer {
namespace {

constexpr const char* kFractionKey = "data.val_fraction";
constexpr size_t kDigitsOfLot = 16;
// Their record has to fit into the header of a safetensors file.
constexpr size_t kMostHeldOut = 4'000'000;

// A lot is a sample's pseudo-random number, and the lowest lots are held out. Returns the value
// that about `fraction` of `lots` lie below. At least one lot stays above it, for training.
uint64_t threshold_of(std::vector<uint64_t> lots, double fraction) {
  const int64_t wanted = std::llround(fraction * static_cast<double>(lots.size()));
  const auto nth = lots.begin() + std::min<int64_t>(wanted, std::ssize(lots) - 1);
  std::ranges::nth_element(lots, nth);
  return *nth;
}

[[noreturn]] void refuse_split(const Config& config, const std::string& cause) {
  config.refuse(kFractionKey, cause +
                                  ", so a part of data.train could hold samples that were trained "
                                  "on. Name the validation data in data.val.");
}

}  // namespace

Split::Record Split::Record::parse(const Config& config, const std::string& text) {
  try {
    const io::Json json = io::parse_json(text);
    Record record{json.at("seed"), json.at("fraction"), json.at("samples"), {}};
    const auto digits = json.at("lots").get<std::string>();
    for (size_t at = 0; at < digits.size(); at += kDigitsOfLot)
      record.lots.insert(std::strtoull(digits.substr(at, kDigitsOfLot).c_str(), nullptr, 16));
    return record;
  } catch (const io::Json::exception&) {
    refuse_split(config, "the record of the held-out samples is damaged");
  }
}

std::string Split::record() const {
  return io::to_text(io::Json{{"seed", record_.seed},
                              {"fraction", record_.fraction},
                              {"samples", record_.samples},
                              {"lots", fmt::format("{:016x}", fmt::join(record_.lots, ""))}});
}

void Split::draw(uint64_t seed, double fraction, bool joins_copies) {
  std::vector<uint64_t> lots;
  std::map<std::string, std::vector<int64_t>> groups;
  Paths files;
  for (int64_t index = 0; index < samples_; ++index) {
    Lot lot = lot_of_(index, seed);
    lots.push_back(lot.number);
    groups[lot.group].push_back(index);
    if (joins_copies && samples_ <= kMostFilesCompared && !lot.file.empty())
      files.push_back(std::move(lot.file));
  }
  // A duplicate gets the lot of its first copy, so that both land on the same side.
  std::vector<uint64_t> drawn = lots;
  if (files.size() == lots.size())
    std::ranges::transform(first_copies(files), drawn.begin(), [&](size_t at) { return lots[at]; });

  std::set<uint64_t> chosen;
  for (const auto& [group, members] : groups) {
    std::vector<uint64_t> own;
    for (const int64_t index : members) own.push_back(drawn[index]);
    const uint64_t threshold = threshold_of(own, fraction);
    std::ranges::copy_if(own, std::inserter(chosen, chosen.end()),
                         [&](uint64_t lot) { return lot < threshold; });
  }
  const Config& config = context_.config();
  if (chosen.empty()) config.refuse(kFractionKey, "it leaves nothing for validation. Raise it.");
  if (chosen.size() > kMostHeldOut) {
    config.refuse(kFractionKey,
                  fmt::format("it holds out over {} samples. Lower it, or name them in data.val.",
                              kMostHeldOut));
  }
  Record record{seed, fraction, samples_, {}};
  for (int64_t index = 0; index < samples_; ++index) {
    if (chosen.contains(drawn[index])) record.lots.insert(lots[index]);
  }
  take(record);
}

// A sample that is missing now may be trained on under another lot, so the record forgets it.
void Split::take(const Record& record) {
  record_ = {record.seed, record.fraction, record.samples, {}};
  is_held_out_.assign(samples_, false);
  for (int64_t index = 0; index < samples_; ++index) {
    const uint64_t lot = lot_of_(index, record.seed).number;
    is_held_out_[index] = record.lots.contains(lot);
    if (is_held_out_[index]) record_.lots.insert(lot);
  }
}

void Split::begin(const StoredWeights& start) {
  if (start.metadata.contains(kHeldOut)) {
    const Record earlier = Record::parse(context_.config(), start.metadata.at(kHeldOut));
    take(earlier);
    if (earlier.samples == samples_ && earlier.fraction == fraction_ &&
        earlier.lots == record_.lots) {
      context_.note(
          "The validation part is the one that the starting weights were not trained on.");
      return;
    }
  }
  draw(context_.seed(), fraction_, /*joins_copies=*/true);
}

void Split::recall_record(const std::string& text) {
  const Record earlier = Record::parse(context_.config(), text);
  take(earlier);
  if (record_.lots.empty()) {
    refuse_split(context_.config(),
                 "the samples that the run held out are gone, or have other names or tokens now");
  }
  if (record_.lots != earlier.lots) {
    context_.note(fmt::format(
        "warning: {} of the {} samples that the run held out are gone or have changed. The "
        "validation part is the other {}.",
        earlier.lots.size() - record_.lots.size(), earlier.lots.size(), record_.lots.size()));
  }
  if (earlier.fraction != fraction_) {
    context_.note(fmt::format("The validation part is the one that the run held out, with {} {}.",
                              kFractionKey, earlier.fraction));
  }
}

void Split::recall(const StoredRun& run) {
  if (run.held_out && !run.held_out->empty()) return recall_record(*run.held_out);
  KeyTexts settings = run.settings;
  settings.emplace("data.val", kUnset);
  const double fraction = std::strtod(settings[kFractionKey].c_str(), nullptr);
  if (run.held_out || fraction == 0 || settings["data.val"] != kUnset)
    refuse_split(context_.config(), "the run has held nothing out");
  draw(std::strtoull(settings["seed"].c_str(), nullptr, 10), fraction, /*joins_copies=*/false);
  redrawn_for_ = run;
}

void Split::recall(const StoredWeights& weights) {
  if (!weights.are_from_trainer()) return begin(weights);
  if (weights.metadata.contains(kHeldOut)) return recall_record(weights.metadata.at(kHeldOut));
  std::filesystem::path output = weights.path.parent_path();
  if (output.filename() == "best" || output.filename() == "ema") output = output.parent_path();
  const std::optional<StoredRun> run = StoredRun::read(output);
  if (!run) refuse_split(context_.config(), "the weights do not say what their run held out");
  recall(*run);
}

void check_redrawn_split(const JobConfig& config, const KeyTexts& data_facts,
                         const StoredRun& run) {
  const auto check = [&](const KeyTexts& now, const KeyTexts& then, const std::string& key) {
    // lockstep 0.1 recorded the size of the data, but not the checksum that now follows it.
    if (!now.contains(key) || !then.contains(key) || now.at(key) == then.at(key) ||
        now.at(key).starts_with(then.at(key) + " "))
      return;
    refuse_split(config, fmt::format("the run is from a release that did not record its split, "
                                     "and {} has changed since",
                                     key == "data.val" ? "data.train" : key));
  };
  for (const char* key : {"data.train", "data.val"}) check(data_facts, run.data_facts, key);
  // The lot of a row of text follows from its tokens.
  for (const char* key : {"data.max_length", "data.chat_template", "data.raw_strings"})
    check(config.all(), run.settings, key);
}

}  // namespace lockstep::trainer
