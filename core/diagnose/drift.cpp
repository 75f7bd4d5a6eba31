#include "drift.h"

#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/backward/operators.h>
#include <lockstep/core/diagnose/checksums.h>
#include <lockstep/core/params/broadcast.h>
#include <lockstep/core/replica.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kReplaced = int64_t{1} << 40;

/// Field number `field` of each rank's message, all of whose fields are lists of 64-bit numbers.
using Table = std::vector<std::vector<uint64_t>>;
Table table_of(const std::vector<std::string>& messages, size_t field) {
  Table table;
  for (const std::string& message : messages) {
    std::vector<std::vector<uint64_t>> fields;
    wire::unpack(message, fields);
    table.push_back(std::move(fields.at(field)));
  }
  return table;
}

std::string pack_lists(const std::vector<std::vector<uint64_t>>& fields) {
  return wire::pack(fields);
}

std::vector<int> ranks_unlike_first(const Table& table, size_t column) {
  std::vector<int> ranks;
  for (int rank = 1; rank < std::ssize(table); ++rank) {
    if (table[rank][column] != table[0][column]) ranks.push_back(rank);
  }
  return ranks;
}

// Rounding errors of `error` in each element add up like a random walk.
bool norms_agree(uint64_t one, uint64_t other, int64_t elements, double error) {
  const auto norm = std::bit_cast<double>(one);
  const double scale = std::max(1.0, norm / static_cast<double>(elements));
  return std::abs(norm - std::bit_cast<double>(other)) <= error * scale * std::sqrt(elements);
}

std::string drift_message(const std::string& name, const std::vector<int>& ranks) {
  return fmt::format(
      "the replicas have drifted apart: parameter \"{}\" on {} differs from rank 0's. Every rank "
      "must load and edit the same weights, and take the same optimizer steps, on gradients from a "
      "backward outside no_sync. An LBFGS closure must return the same loss on every rank, as "
      "ddp.backward_mean does.",
      name, launcher::name_ranks(ranks));
}

}  // namespace

DriftCheck::DriftCheck(Replica& replica)
    : replica_(replica), named_parameters_(replica.model().named_parameters().pairs()) {}

void DriftCheck::start() {
  for (const ParameterState& parameter : replica_.parameters()) {
    histories_.push_back({WriteMark(parameter.tensor)});
  }
}

void DriftCheck::check_structure() const {
  const auto now = replica_.model().named_parameters().pairs();
  const auto [known, found] = std::ranges::mismatch(
      named_parameters_, now,
      [](const auto& one, const auto& other) { return one.second.is_same(other.second); });
  if (known == named_parameters_.end() && found == now.end()) return;
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" was added, replaced or removed after DistributedDataParallel was attached. "
      "Change the model first, or attach a new one.",
      (found != now.end() ? *found : *known).first));
}

std::vector<uint64_t> DriftCheck::own_checksums() const {
  const PlainOperators plain;
  std::vector<at::Tensor> whole;
  for (const ParameterState& parameter : replica_.parameters()) {
    const TensorShard shard = shard_of(parameter.tensor);
    whole.push_back(shard.is_whole() ? shard.values : at::empty({0}));
  }
  std::vector<uint64_t> sums = checksums(whole);
  for (const ParameterState& parameter : replica_.parameters()) {
    sums[parameter.index] ^= parameter.assigned;
  }
  return sums;
}

// The L1 norm, which a change of any element moves.
double DriftCheck::norm_of(size_t parameter) const {
  const PlainOperators plain;
  const at::Tensor values = shard_of(replica_.parameters()[parameter].tensor).values;
  return values.abs().sum(at::kDouble).item<double>();
}

// What adding and subtracting a perturbation at each step can have left in a weight of size 1.
double DriftCheck::rounding_error() const {
  return 4 * std::numeric_limits<float>::epsilon() * std::sqrt(reductions_ + 1);
}

bool DriftCheck::remove_rounding_errors(size_t parameter, Site site) {
  const PlainOperators plain;
  const TensorShard own = shard_of(replica_.parameters()[parameter].tensor);
  if (!perturbs_ || !own.is_whole()) return false;
  const at::Tensor first = own.values.clone();
  broadcast_tensors(replica_.communicator(), {first}, 0, {.label = "the weights", .site = site});
  const at::Tensor allowed = first.abs().clamp_min(1) * rounding_error();
  const bool near = (own.values - first).abs().le(allowed).all().item<bool>();
  if (!replica_.group().all(near, site)) return false;
  own.values.copy_(first);
  return true;
}

void DriftCheck::report_drift(size_t parameter, const std::vector<int>& ranks) {
  reported_ = true;
  const std::string message = drift_message(replica_.parameters()[parameter].name, ranks);
  watch_.reset();
  replica_.communicator().throw_everywhere<std::runtime_error>(message);
}

void DriftCheck::compare(Site site) {
  if (replica_.communicator().size() == 1) return;
  const auto all = replica_.communicator().gather(
      {.operation = "comparing the replicas", .site = site},
      pack_lists({own_checksums(), {static_cast<uint64_t>(suspensions_)}}));
  if (std::ranges::any_of(table_of(all, 1), [](auto& row) { return row[0] > 0; })) return;
  const Table sums = table_of(all, 0);
  for (size_t index = 0; index < histories_.size(); ++index) {
    const std::vector<int> ranks = ranks_unlike_first(sums, index);
    if (!ranks.empty() && !remove_rounding_errors(index, site)) report_drift(index, ranks);
  }
  watch_.reset();
  reported_ = false;
}

void DriftCheck::compare_if_suspect(Site site) {
  if (watch_) compare(site);
}

Scope DriftCheck::suspend() {
  ++suspensions_;
  return {nullptr, [this](void*) { --suspensions_; }};
}

void DriftCheck::compare_later(const std::string& occasion, bool ignores_loads_on_rank_zero) {
  if (replica_.communicator().size() == 1 || reported_ || suspensions_ > 0) return;
  std::vector<std::string> names;
  std::vector<int64_t> elements;
  std::vector<uint64_t> ignored;
  std::vector<uint64_t> values = own_checksums();
  for (const ParameterState& parameter : replica_.parameters()) {
    names.push_back(parameter.name);
    const bool approximate = perturbs_ && shard_of(parameter.tensor).is_whole();
    elements.push_back(approximate ? parameter.elements() : 0);
    if (approximate) values[parameter.index] = std::bit_cast<uint64_t>(norm_of(parameter.index));
    const bool replaced =
        histories_[parameter.index].mark.storage != WriteMark(parameter.tensor).storage;
    ignored.push_back(replaced && ignores_loads_on_rank_zero ? 1 : 0);
  }
  replica_.communicator().deferred_checks().add(
      occasion + replica_.label_suffix(), pack_lists({values, ignored}),
      [names, elements, error = rounding_error()](const auto& all) -> std::optional<std::string> {
        const Table sums = table_of(all, 0);
        const Table replaced = table_of(all, 1);
        for (size_t index = 0; index < names.size(); ++index) {
          std::vector<int> ranks = ranks_unlike_first(sums, index);
          std::erase_if(ranks, [&](int rank) {
            return elements[index] > 0 &&
                   norms_agree(sums[0][index], sums[rank][index], elements[index], error);
          });
          if (!ranks.empty() && replaced[0][index] <= replaced[ranks[0]][index]) {
            return drift_message(names[index], ranks);
          }
        }
        return {};
      });
}

// When training is over, rank 0 alone may load or convert the weights, to evaluate or export them.
void DriftCheck::compare_on_detaching() {
  watch_.reset();
  compare_later("detaching", /*ignores_loads_on_rank_zero=*/true);
}

void DriftCheck::note_grad_call() {
  note_local_gradients();
  const int64_t calls = ++grad_calls_;
  if (calls % replica_.options().check_replicas_every != 0) return;
  compare_later(fmt::format("call {} after reduction {}", calls, reductions_), false);
}

// Asks for a comparison if a parameter was written more often than in any step before, which looks
// like a load, or like an edit on only some ranks.
std::string DriftCheck::note() {
  bool looks_edited = false;
  for (const ParameterState& parameter : replica_.parameters()) {
    History& history = histories_[parameter.index];
    const WriteMark before = std::exchange(history.mark, WriteMark(parameter.tensor));
    const bool replaced = before.storage != history.mark.storage;
    history.writes = replaced ? kReplaced : history.mark.version - before.version;
    looks_edited |= history.writes > history.most_writes;
    if (!replaced) history.most_writes = std::max(history.most_writes, history.writes);
  }
  grad_calls_ = 0;
  return wire::pack(looks_edited, has_local_gradients_.exchange(false));
}

void DriftCheck::after_reduction(const std::vector<std::string>& notes, Site site) {
  bool due = ++reductions_ % replica_.options().check_replicas_every == 0;
  bool after_local_gradients = false;
  for (const std::string& note : notes) {
    bool looks_edited = false;
    bool had_local_gradients = false;
    wire::unpack(note, looks_edited, had_local_gradients);
    due |= looks_edited;
    after_local_gradients |= had_local_gradients;
  }
  if (watch_) review_watch(site);
  if (!due || watch_) return;
  replica_.communicator().together([&] { check_structure(); }, site);
  if (replica_.communicator().size() > 1) compare_in_backward(after_local_gradients, site);
}

bool DriftCheck::trains(size_t parameter) const {
  const Gradient& gradient = replica_.reducer().gradient(replica_.parameters()[parameter]);
  return gradient.state() == GradientState::reduced;
}

void DriftCheck::compare_in_backward(bool after_local_gradients, Site site) {
  std::vector<uint64_t> writes;
  std::vector<uint64_t> watchable;
  for (const ParameterState& parameter : replica_.parameters()) {
    writes.push_back(histories_[parameter.index].writes);
    const bool may_change = trains(parameter.index) || writes.back() > 0;
    watchable.push_back(may_change && shard_of(parameter.tensor).is_whole() ? 1 : 0);
  }
  const std::vector<uint64_t> own = own_checksums();
  const auto all = replica_.communicator().gather(
      {.operation = "comparing the replicas", .site = site}, pack_lists({own, writes, watchable}));
  const Table sums = table_of(all, 0);
  std::vector<size_t> differing;
  for (size_t index = 0; index < own.size(); ++index) {
    if (!ranks_unlike_first(sums, index).empty()) differing.push_back(index);
  }
  if (differing.empty()) return;

  watchable = table_of(all, 2)[0];
  const auto found = std::ranges::find_if(differing, [&](size_t at) { return watchable[at] != 0; });
  const size_t index = found != differing.end() ? *found : differing.front();
  // A perturbation is made by every rank, or follows a local backward.
  const bool edited_alike = ranks_unlike_first(table_of(all, 1), index).empty();
  if (found == differing.end() || !(edited_alike || after_local_gradients)) {
    report_drift(index, ranks_unlike_first(sums, index));
  }
  const double norm = norm_of(index);
  const auto extreme = [&](Reduce op) {
    return std::bit_cast<uint64_t>(replica_.group().reduce(norm, op, site));
  };
  const ParameterState& parameter = replica_.parameters()[index];
  const uint64_t smallest = extreme(Reduce::min);
  perturbs_ |= !norms_agree(smallest, extreme(Reduce::max), parameter.elements(), rounding_error());
  watch_ =
      std::make_unique<Watch>(Watch{index, ranks_unlike_first(sums, index), {{own[index], norm}}});
  watch_->observer = observe_uses(parameter.tensor, [this, &parameter] {
    const PlainOperators plain;
    watch_->seen.emplace(checksums({parameter.tensor.variable_data()})[0],
                         norm_of(parameter.index));
  });
}

void DriftCheck::review_watch(Site site) {
  std::vector<uint64_t> own;
  for (const auto& [checksum, norm] : watch_->seen) {
    own.push_back(perturbs_ ? std::bit_cast<uint64_t>(norm) : checksum);
  }
  const Table seen =
      table_of(replica_.communicator().gather({.operation = "comparing the replicas", .site = site},
                                              pack_lists({own})),
               0);
  const auto unchanged = [](const auto& values) { return values.size() == 1; };
  if (std::ranges::all_of(seen, unchanged) && trains(watch_->parameter)) return;
  const int64_t elements = replica_.parameters()[watch_->parameter].elements();
  const auto all_had = [&](uint64_t value) {
    const auto agrees = [&](uint64_t other) {
      return perturbs_ ? norms_agree(value, other, elements, rounding_error()) : value == other;
    };
    return std::ranges::all_of(seen, [&](auto& row) { return std::ranges::any_of(row, agrees); });
  };
  if (std::ranges::none_of(seen[0], all_had)) {
    report_drift(watch_->parameter, watch_->differing_ranks);
  }
  watch_.reset();
}

}  // namespace lockstep::detail
