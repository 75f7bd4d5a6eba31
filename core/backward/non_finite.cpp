#include "non_finite.h"

#include <fmt/format.h>

#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr int kMostSkips = 5;
// A loss scale that has been halved this often is not the trouble.
constexpr int kMostSkipsWhenScaling = 40;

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

  Verdict& verdict = unreviewed_.emplace_back(
      Verdict{++reductions_, by_rank.to(at::kCPU, at::kFloat, /*non_blocking=*/true), {}});
  if (!by_rank.is_cpu())
    verdict.arrives.emplace(by_rank.device().type()).record(current_stream(by_rank.device()));
}

std::vector<int> NonFiniteCheck::Verdict::ranks() {
  if (arrives) arrives->synchronize();
  arrives.reset();
  std::vector<int> blamed;
  for (int rank = 0; rank < by_rank.numel(); ++rank) {
    if (by_rank.data_ptr<float>()[rank] != 0) blamed.push_back(rank);
  }
  return blamed;
}

bool NonFiniteCheck::last_was_bad() {
  return unreviewed_.empty() ? bad_in_a_row_ > 0 : !unreviewed_.back().ranks().empty();
}

void NonFiniteCheck::on_save(Site site) {
  review_all_but(0);
  if (!found_any_) return;
  const auto check_weights = [&] {
    for (const Parameter& parameter : replica_.parameters) {
      if (shard_of(parameter.tensor).values.isfinite().all().item<bool>()) continue;
      throw std::runtime_error(fmt::format(
          "parameter \"{}\" is NaN or infinite, since a step was taken on such a gradient. Load "
          "earlier weights before you save.",
          parameter.name));
    }
  };
  communicator_.together(check_weights, site);
}

void NonFiniteCheck::review_all_but(size_t latest) {
  while (unreviewed_.size() > latest) {
    Verdict oldest = std::move(unreviewed_.front());
    unreviewed_.pop_front();
    review(std::move(oldest));
  }
}

void NonFiniteCheck::review(Verdict verdict) {
  const std::vector<int> ranks = verdict.ranks();
  bad_in_a_row_ = ranks.empty() ? 0 : bad_in_a_row_ + 1;
  if (ranks.empty()) return;
  found_any_ = true;

  const std::string what = fmt::format("the gradient of {} is NaN or infinite in backward #{}",
                                       launcher::name_ranks(ranks), verdict.reduction);
  const char* const advice = "Check that rank's data and loss, or lower the learning rate.";
  const int most_skips = policy_ == Policy::skip ? kMostSkips : kMostSkipsWhenScaling;
  // After an error, a later verdict would only report the same again.
  if (policy_ == Policy::stop || bad_in_a_row_ >= most_skips) unreviewed_.clear();
  if (policy_ == Policy::stop) {
    communicator_.throw_everywhere<std::runtime_error>(
        fmt::format("{}. {} lockstep's own optimizers would skip such a step.", what, advice));
  }
  if (bad_in_a_row_ >= most_skips) {
    communicator_.throw_everywhere<std::runtime_error>(
        fmt::format("{}, which makes {} in a row. {}", what, bad_in_a_row_, advice));
  }
  if (policy_ == Policy::skip && communicator_.rank() == 0) {
    print_lines("warning: " + what + ", so all ranks skip that step.");
  }
}

}  // namespace lockstep::detail
