// Finds out whether the ranks' weights have drifted apart, by comparing checksums.
//
// A difference proves drift when the weights are saved, stepped or detached. During backward it may
// not: methods such as SAM perturb the weights on each rank, and put them back before the step. So
// there one parameter that differs is watched, to see whether all ranks come back to one value. A
// program that takes its perturbation off by subtraction comes back only to within rounding, so
// from then on its weights are compared by their norms.
#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/autograd/operators.h>
#include <lockstep/core/diagnose/checks.h>
#include <lockstep/core/tensors/across_ranks.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

/// One value that a parameter has on one rank.
struct Fingerprint {
  uint64_t checksum = 0;
  /// The L1 norm, and how far rounding may have moved it. Both are 0 if only the checksum counts.
  double norm = 0;
  double tolerance = 0;
  /// How often the parameter was written between the last two reductions.
  int64_t writes = 0;
  /// Whether this rank's value need not be that of the other ranks.
  bool is_excused = false;

  bool agrees_with(const Fingerprint& other) const {
    return checksum == other.checksum || std::abs(norm - other.norm) < tolerance;
  }
};
using Fingerprints = std::vector<Fingerprint>;

std::vector<Fingerprints> unpack_by_rank(const std::vector<std::string>& messages) {
  std::vector<Fingerprints> by_rank;
  for (const std::string& message : messages) wire::unpack(message, by_rank.emplace_back());
  return by_rank;
}

std::vector<int> ranks_unlike_first(const std::vector<Fingerprints>& by_rank, size_t parameter) {
  std::vector<int> ranks;
  for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
    if (!by_rank[0][parameter].agrees_with(by_rank[rank][parameter])) ranks.push_back(rank);
  }
  return ranks;
}

std::string drift_message(const std::string& name, const std::vector<int>& ranks) {
  return fmt::format(
      "the replicas have drifted apart: parameter \"{}\" on {} differs from rank 0's. Every rank "
      "must load and edit the same weights, and take the same optimizer steps, on gradients from a "
      "backward outside no_sync. An LBFGS closure must return the same loss on every rank, as "
      "ddp.backward_mean does.",
      name, launcher::name_ranks(ranks));
}

class DriftCheck final : public Observer {
 public:
  explicit DriftCheck(Replica& replica) : replica_(replica) {
    for (const Parameter& each : replica.parameters) histories_.push_back({WriteMark(each.tensor)});
  }

  void on_backward(bool is_synchronized) override {
    if (!is_synchronized) has_local_gradients_ = true;
  }

  // A loop that trains with `autograd::grad` never reduces, so it is checked every so many calls.
  void on_grad_call() override {
    has_local_gradients_ = true;
    const int64_t calls = ++grad_calls_;
    if (calls % replica_.options.check_replicas_every != 0) return;
    compare_later(fmt::format("call {} after reduction {}", calls, reductions_), fingerprints());
  }

  // Asks for a comparison if a parameter was written more often than in any step before, which
  // looks like a load, or like an edit on only some ranks. Getting other memory counts as very many
  // writes.
  std::string note() override {
    bool looks_edited = false;
    for (const Parameter& parameter : replica_.parameters) {
      History& history = histories_[parameter.index];
      const WriteMark before = std::exchange(history.mark, WriteMark(parameter.tensor));
      const bool replaced = before.storage != history.mark.storage;
      history.writes = replaced ? INT64_MAX : history.mark.version - before.version;
      looks_edited |= history.writes > history.most_writes;
      if (!replaced) history.most_writes = std::max(history.most_writes, history.writes);
    }
    grad_calls_ = 0;
    return wire::pack(looks_edited, has_local_gradients_.exchange(false));
  }

  void on_reduction(const std::vector<std::string>& notes, Site site) override {
    bool is_due = ++reductions_ % replica_.options.check_replicas_every == 0;
    bool follows_local_gradients = false;
    for (const std::string& note : notes) {
      const auto [looks_edited, had_local_gradients] = wire::read<bool, bool>(note);
      is_due |= looks_edited;
      follows_local_gradients |= had_local_gradients;
    }
    if (watch_) review_watch(site);
    if (!is_due || watch_) return;
    replica_.group.together([&] { replica_.check_structure(); }, site);
    if (replica_.group.size() > 1) compare_in_backward(follows_local_gradients, site);
  }

  void on_step(bool overwrites_edits) override {
    if (overwrites_edits || watch_) on_save(replica_.site);
  }

  void on_save(Site site) override {
    if (replica_.group.size() == 1) return;
    const auto by_rank = gather(fingerprints(), site);
    const auto has_swapped_weights = [](const Fingerprints& all) {
      return !all.empty() && all[0].is_excused;
    };
    if (std::ranges::any_of(by_rank, has_swapped_weights)) return;
    for (const Parameter& parameter : replica_.parameters) {
      const std::vector<int> ranks = ranks_unlike_first(by_rank, parameter.index);
      if (!ranks.empty()) report(parameter, ranks);
    }
    watch_.reset();
    has_reported_ = false;
  }

  // When training is over, rank 0 alone may load or convert the weights, to evaluate or export
  // them.
  void on_detach() override {
    watch_.reset();
    Fingerprints own = fingerprints();
    for (const Parameter& each : replica_.parameters)
      own[each.index].is_excused =
          histories_[each.index].mark.storage != WriteMark(each.tensor).storage;
    compare_later("detaching", own);
  }

 private:
  struct History {
    WriteMark mark;
    int64_t writes = 0;
    int64_t most_writes = 0;
  };
  struct Watch {
    const Parameter* parameter;
    std::vector<int> differing_ranks;
    /// The values that the parameter has had on this rank since, by their checksums.
    std::map<uint64_t, Fingerprint> seen;
    Scope observer = {};
  };

  // Adding and subtracting a perturbation leaves an error of a few epsilons at each step. Those of
  // the steps and of the elements add up like a random walk.
  Fingerprint with_norm(Fingerprint print, const at::Tensor& values) const {
    const auto elements = static_cast<double>(values.numel());
    print.norm = values.abs().sum(at::kDouble).item<double>();
    print.tolerance = 4 * std::numeric_limits<float>::epsilon() * std::sqrt(reductions_ + 1) *
                      std::max(1.0, print.norm / elements) * std::sqrt(elements);
    return print;
  }

  Fingerprints fingerprints() const {
    const PlainOperators plain;
    if (replica_.group.size() == 1) return Fingerprints(histories_.size());
    std::vector<at::Tensor> whole;
    for (const Parameter& parameter : replica_.parameters) {
      const TensorShard shard = shard_of(parameter.tensor);
      whole.push_back(shard.is_whole() ? shard.values : at::empty({0}));
    }
    Fingerprints all;
    for (const uint64_t checksum : checksums(whole)) {
      const size_t index = all.size();
      all.push_back({.checksum = checksum ^ replica_.parameters[index].assigned_checksum,
                     .writes = histories_[index].writes,
                     .is_excused = replica_.swapped_weights > 0});
      if (perturbs_) all.back() = with_norm(all.back(), whole[index]);
    }
    return all;
  }

  std::vector<Fingerprints> gather(const Fingerprints& own, Site site) const {
    const Call call{.operation = "comparing the replicas", .site = site};
    return unpack_by_rank(replica_.communicator().gather(call, wire::pack(own)));
  }

  [[noreturn]] void report(const Parameter& parameter, const std::vector<int>& ranks) {
    has_reported_ = true;
    const std::string message = drift_message(parameter.name, ranks);
    watch_.reset();
    replica_.communicator().throw_everywhere<std::runtime_error>(message);
  }

  // This is not collective. The comparison takes place during the ranks' next host collective, or
  // when the group ends.
  void compare_later(const std::string& occasion, const Fingerprints& own) {
    if (replica_.group.size() == 1 || has_reported_ || replica_.swapped_weights > 0) return;
    std::vector<std::string> names;
    for (const Parameter& parameter : replica_.parameters) names.push_back(parameter.name);
    replica_.communicator().deferred_checks().add(
        occasion + replica_.suffix, wire::pack(own),
        [names](const auto& messages) -> std::optional<std::string> {
          const auto by_rank = unpack_by_rank(messages);
          for (size_t index = 0; index < names.size(); ++index) {
            const std::vector<int> ranks = ranks_unlike_first(by_rank, index);
            if (ranks.empty() ||
                (by_rank[0][index].is_excused && !by_rank[ranks[0]][index].is_excused))
              continue;
            return drift_message(names[index], ranks);
          }
          return {};
        });
  }

  static bool trains(const Parameter& parameter) {
    return parameter.gradient->state() == GradientState::reduced;
  }

  void compare_in_backward(bool follows_local_gradients, Site site) {
    const auto by_rank = gather(fingerprints(), site);
    const auto differing = replica_.select(
        [&](const Parameter& each) { return !ranks_unlike_first(by_rank, each.index).empty(); });
    if (differing.empty()) return;
    // Watching is of use only if the values are at hand, and are going to change.
    const auto watchable = std::ranges::find_if(differing, [&](const Parameter* each) {
      return (trains(*each) || by_rank[0][each->index].writes > 0) &&
             shard_of(each->tensor).is_whole();
    });
    const Parameter& parameter = watchable != differing.end() ? **watchable : *differing.front();
    const std::vector<int> ranks = ranks_unlike_first(by_rank, parameter.index);
    // A perturbation is made by every rank, or follows a local backward.
    const bool edited_alike = std::ranges::all_of(by_rank, [&](const Fingerprints& each) {
      return each[parameter.index].writes == by_rank[0][parameter.index].writes;
    });
    if (watchable == differing.end() || !(edited_alike || follows_local_gradients))
      report(parameter, ranks);

    const auto look = [this, &parameter] {
      const PlainOperators plain;
      const at::Tensor values = parameter.tensor.variable_data();
      const Fingerprint now = with_norm({checksums({values})[0]}, values);
      return watch_->seen[now.checksum] = now;
    };
    watch_ = Watch{&parameter, ranks};
    perturbs_ |= !ranks_unlike_first(gather({look()}, site), 0).empty();
    watch_->observer = observe_uses(parameter.tensor, look);
  }

  // The difference was a perturbation if there is a value that every rank has had since.
  void review_watch(Site site) {
    Fingerprints own;
    for (const auto& [checksum, print] : watch_->seen)
      own.push_back(perturbs_ ? print : Fingerprint{checksum});
    const auto by_rank = gather(own, site);
    const auto is_unchanged = [](const Fingerprints& seen) { return seen.size() == 1; };
    if (std::ranges::all_of(by_rank, is_unchanged) && trains(*watch_->parameter)) return;
    const auto all_had = [&](const Fingerprint& value) {
      return std::ranges::all_of(by_rank, [&](const Fingerprints& seen) {
        return std::ranges::any_of(
            seen, [&](const Fingerprint& each) { return value.agrees_with(each); });
      });
    };
    if (std::ranges::none_of(by_rank[0], all_had))
      report(*watch_->parameter, watch_->differing_ranks);
    watch_.reset();
  }

  Replica& replica_;
  std::vector<History> histories_;
  std::optional<Watch> watch_;
  int64_t reductions_ = 0;
  /// Whether the ranks' weights have differed in backward by more than rounding.
  bool perturbs_ = false;
  bool has_reported_ = false;
  std::atomic<int64_t> grad_calls_ = 0;
  /// Whether this rank has computed gradients that were not reduced, which it may perturb by.
  std::atomic<bool> has_local_gradients_ = false;
};

}  // namespace

std::shared_ptr<Observer> make_drift_check(Replica& replica) {
  return std::make_shared<DriftCheck>(replica);
}

}  // namespace lockstep::detail
