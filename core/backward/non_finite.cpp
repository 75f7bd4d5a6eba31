#include "non_finite.h"

#include <fmt/format.h>

#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr int kMostSkips = 5;
// A loss scale that has been halved this often is not the trouble.
constexpr int kMostSkipsWhenScaling = 40;
constexpr const char* kAdvice = "Check that rank's data and loss, or lower the learning rate.";

at::Tensor zeros_by_rank(const Communicator& communicator) {
  return at::zeros({communicator.size()}, at::dtype(at::kFloat).device(communicator.device()));
}

}  // namespace

at::Tensor any_non_finite(const std::vector<at::Tensor>& tensors, c10::Device device) {
  std::vector<at::Tensor> candidates;
  std::ranges::copy_if(tensors, std::back_inserter(candidates), [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.numel() > 0 && tensor.is_floating_point();
  });
  if (candidates.empty()) return at::zeros({}, at::dtype(at::kFloat).device(device));
  const at::Tensor largest = at::stack(at::_foreach_norm(candidates, INFINITY));
  return largest.isfinite().all().logical_not().to(device, at::kFloat);
}

NonFiniteCheck::NonFiniteCheck(Replica& replica)
    : replica_(replica),
      communicator_(replica.communicator()),
      found_inf_(zeros_by_rank(communicator_)[0]) {}

Collective NonFiniteCheck::inspected(Collective reduction) {
  const at::Tensor& gradients = reduction.input;
  if (communicator_.detects_non_finite()) {
    if (!blamed_.defined()) blamed_ = zeros_by_rank(communicator_);
    reduction.non_finite_ranks = blamed_;
  } else if (gradients.numel() > 0) {
    // In fp16 the sum over the ranks can overflow where no single rank does.
    const at::Tensor witness = gradients.scalar_type() == at::kHalf
                                   ? gradients.abs().max() * communicator_.size()
                                   : gradients.sum();
    witnesses_.push_back(witness.to(at::kDouble));
  }
  return reduction;
}

void NonFiniteCheck::inspect_instead(const std::vector<at::Tensor>& gradients) {
  forget();
  const at::Tensor found = any_non_finite(gradients, communicator_.device());
  // The logarithm of 0 is not finite.
  witnesses_.push_back((1 - found).log().to(at::kDouble));
}

void NonFiniteCheck::forget() {
  witnesses_.clear();
  blamed_.reset();
}

void NonFiniteCheck::conclude(Site site) {
  const at::Tensor by_rank = blamed_.defined() ? blamed_ : zeros_by_rank(communicator_);
  if (!witnesses_.empty()) {
    // `x * 0` is not 0 only for NaN and infinity.
    by_rank[communicator_.rank()].copy_(at::stack(witnesses_).sum().mul_(0).ne(0));
  }
  forget();
  communicator_.run({Collective::Kind::all_reduce, by_rank, by_rank, Reduce::max},
                    {.label = "the check for NaN gradients", .site = site});
  found_inf_ = by_rank.max();

  unreviewed_.push_back({++reductions_, std::exchange(has_stepped_, false), HostCopy(by_rank)});
}

std::vector<int> NonFiniteCheck::Verdict::ranks() const {
  const at::Tensor& values = by_rank.wait();
  std::vector<int> blamed;
  for (int rank = 0; rank < values.numel(); ++rank) {
    if (values.data_ptr<float>()[rank] != 0) blamed.push_back(rank);
  }
  return blamed;
}

bool NonFiniteCheck::last_was_bad() {
  return unreviewed_.empty() ? bad_in_a_row_ > 0 : !unreviewed_.back().ranks().empty();
}

// A mask may hold infinities on purpose, so only trainable weights count.
std::optional<std::string> NonFiniteCheck::find_spoiled_weight() const {
  if (latest_fault_.empty()) return {};
  for (const Parameter& parameter : replica_.parameters) {
    if (!parameter.tensor.requires_grad() ||
        shard_of(parameter.tensor).values.isfinite().all().item<bool>()) {
      continue;
    }
    return fmt::format(
        "{}, and a step has taken it into parameter \"{}\". {} Skip such a step, as lockstep's own "
        "optimizers do.",
        latest_fault_, parameter.name, kAdvice);
  }
  return {};
}

void NonFiniteCheck::on_save(Site site) {
  review_all_but(0);
  if (latest_fault_.empty()) return;
  const auto check_weights = [&] {
    const auto fault = find_spoiled_weight();
    has_reported_ = fault.has_value();
    if (fault) throw std::runtime_error(*fault);
  };
  communicator_.together(check_weights, site);
}

void NonFiniteCheck::on_detach() {
  review_all_but(0);
  if (const auto fault = has_reported_ ? std::nullopt : find_spoiled_weight())
    communicator_.throw_everywhere<std::runtime_error>(*fault);
}

void NonFiniteCheck::review_all_but(size_t latest) {
  while (unreviewed_.size() > latest) {
    const Verdict oldest = std::move(unreviewed_.front());
    unreviewed_.pop_front();
    review(oldest);
  }
}

void NonFiniteCheck::review(const Verdict& verdict) {
  // After an error, a later verdict would only report the same again.
  const auto stop = [&](const std::string& message) {
    unreviewed_.clear();
    has_reported_ = true;
    communicator_.throw_everywhere<std::runtime_error>(message);
  };
  // Under any other policy the steps are skipped, and reading the weights would only cost time.
  if (bad_in_a_row_ > 0 && policy_ == Policy::leave) {
    if (const auto fault = find_spoiled_weight()) stop(*fault);
  }
  const std::vector<int> ranks = verdict.ranks();
  if (ranks.empty()) {
    bad_in_a_row_ = 0;
    return;
  }
  if (bad_in_a_row_ == 0 || verdict.follows_step || policy_ == Policy::expect) ++bad_in_a_row_;
  has_reported_ = false;
  latest_fault_ = fmt::format("the gradient of {} is NaN or infinite in backward #{}",
                              launcher::name_ranks(ranks), verdict.reduction);
  if (bad_in_a_row_ >= (policy_ == Policy::skip ? kMostSkips : kMostSkipsWhenScaling))
    stop(fmt::format("{}, which makes {} in a row. {}", latest_fault_, bad_in_a_row_, kAdvice));
  if (policy_ == Policy::skip && communicator_.rank() == 0)
    print_lines("warning: " + latest_fault_ + ", so all ranks skip that step.");
}

}  // namespace lockstep::detail
