#include "health.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <lockstep/comm/errors.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/core/autograd.h>
#include <lockstep/core/reducer.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr int kMostSkips = 5;
// A loss scale that has been halved this often is not the trouble.
constexpr int kMostSkipsWhenScaling = 40;

}  // namespace

Health::Health(Communicator& communicator)
    : communicator_(communicator),
      culprits_(
          at::zeros({communicator.size()}, at::dtype(at::kFloat).device(communicator.device()))),
      found_inf_(culprits_.new_zeros({})) {}

Collective Health::inspected(Collective reduction) {
  const at::Tensor& gradients = reduction.input;
  if (communicator_.detects_non_finite()) reduction.non_finite_ranks = culprits_;
  if (communicator_.detects_non_finite() || gradients.numel() == 0) return reduction;
  // In fp16 the sum over the ranks can overflow where no single rank does.
  const at::Tensor witness = gradients.scalar_type() == at::kHalf
                                 ? gradients.abs().max() * communicator_.size()
                                 : gradients.sum();
  witnesses_.push_back(witness.to(at::kDouble));
  return reduction;
}

void Health::forget() {
  witnesses_.clear();
  culprits_ = at::zeros_like(culprits_);
}

void Health::conclude(bool adds_to_earlier, Site site) {
  review();
  const at::Tensor culprits = culprits_;
  if (!witnesses_.empty()) {
    culprits[communicator_.rank()].copy_(at::stack(witnesses_).sum().isfinite().logical_not());
  }
  forget();
  communicator_.run({Collective::Kind::all_reduce, culprits, culprits, Reduce::max},
                    {.label = "the check for NaN gradients", .site = site});
  found_inf_ = adds_to_earlier ? at::maximum(found_inf_, culprits.max()) : culprits.max();
  ++reductions_;

  unread_ = culprits.to(at::kCPU, at::kFloat, /*non_blocking=*/true);
  if (culprits.is_cpu()) return review();
  const c10::Device device = culprits.device();
  unread_arrives_.emplace(device.type());
  unread_arrives_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void Health::review() {
  if (!unread_.defined()) return;
  if (unread_arrives_) unread_arrives_->synchronize();
  const at::Tensor verdict = std::exchange(unread_, {});
  std::vector<int> culprits;
  for (int rank = 0; rank < communicator_.size(); ++rank) {
    if (verdict.data_ptr<float>()[rank] != 0) culprits.push_back(rank);
  }
  bad_in_a_row_ = culprits.empty() ? 0 : bad_in_a_row_ + 1;
  if (culprits.empty()) return;

  const std::string what = fmt::format("the gradient of {} is NaN or infinite in backward #{}",
                                       launcher::name_ranks(culprits), reductions_);
  const char* const advice = "Check that rank's data and loss, or lower the learning rate.";
  if (policy_ == Policy::stop) {
    communicator_.throw_everywhere<std::runtime_error>(
        fmt::format("{}. {} lockstep's own optimizers would skip such a step.", what, advice));
  }
  if (bad_in_a_row_ >= (policy_ == Policy::skip ? kMostSkips : kMostSkipsWhenScaling)) {
    communicator_.throw_everywhere<std::runtime_error>(
        fmt::format("{}, which makes {} in a row. {}", what, bad_in_a_row_, advice));
  }
  if (policy_ == Policy::skip && communicator_.rank() == 0) {
    print_lines(what + ", so all ranks skip that step.");
  }
}

void Health::review_last() noexcept {
  if (std::uncaught_exceptions() > 0 || communicator_.over()) return;
  try {
    review();
  } catch (const std::exception& error) {
    report(error);
    note_unthrown_failure();
  }
}

void review_gradient_of(const at::Tensor& parameter) {
  if (const Slot* const slot = slot_of(parameter)) slot->reducer.health().review();
}

}  // namespace lockstep::detail
