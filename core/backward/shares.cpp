#include "shares.h"

#include <algorithm>
#include <numeric>

#include <c10/core/GradMode.h>

namespace lockstep::detail {
namespace {

int64_t total_of(const std::vector<int64_t>& rows) { return std::reduce(rows.begin(), rows.end()); }

}  // namespace

std::vector<std::shared_ptr<LoaderPass>> Shares::passes() const {
  std::vector<std::shared_ptr<LoaderPass>> alive;
  for (const auto& each : passes_) {
    if (auto pass = each.lock()) alive.push_back(std::move(pass));
  }
  return alive;
}

void Shares::hand_out(const std::shared_ptr<LoaderPass>& pass, std::vector<int64_t> rows) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(passes_, [&](const auto& each) { return each.expired() || each.lock() == pass; });
  passes_.push_back(pass);
  ++batches_;
  if (!std::exchange(pass->is_fresh, true)) pass->splits.clear();
  const bool is_even = std::ranges::count(rows, rows[0]) == std::ssize(rows);
  pass->splits.insert(is_even ? std::vector<int64_t>() : rows);
  pass->rows = std::move(rows);
  pass->had_gradients = c10::GradMode::is_enabled();
}

void Shares::consume() {
  const std::scoped_lock lock(mutex_);
  for (const auto& pass : passes()) pass->is_fresh = false;
}

std::optional<double> Shares::weight() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<LoaderPass>> candidates = passes();
  // A batch that no backward has used goes before one that has been used, and one for training goes
  // before one for evaluation.
  const auto priority = [](const auto& pass) {
    return std::tuple(pass->is_open, pass->had_gradients, pass->is_open && pass->is_fresh);
  };
  if (candidates.empty()) return 1;
  const auto best = priority(*std::ranges::max_element(candidates, {}, priority));
  std::erase_if(candidates, [&](const auto& pass) { return priority(pass) != best; });

  std::set<std::vector<int64_t>> splits;
  if (const LoaderPass& latest = *candidates.back(); latest.is_open) {
    for (const auto& pass : candidates) splits.insert(pass->splits.begin(), pass->splits.end());
  } else if (latest.had_gradients && (latest.is_fresh || !latest.is_complete)) {
    // The program has taken batches out of the loop, to train on them now.
    splits = latest.splits;
  }
  if (splits.size() > 1) return {};
  if (splits.empty() || splits.begin()->empty()) return 1;
  const std::vector<int64_t>& rows = *splits.begin();
  return static_cast<double>(rows[rank_] * std::ssize(rows)) / static_cast<double>(total_of(rows));
}

double Shares::require(std::optional<double> weight) {
  if (weight) return *weight;
  throw std::invalid_argument(
      "loss.backward() cannot weigh the ranks by their rows, since the loaders have handed out "
      "several batches that are split differently. Call ddp.backward_mean(loss, rows) for the loss "
      "of each.");
}

bool Shares::is_share(int64_t rows) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(passes(), [&](const auto& pass) {
    return pass->is_open && pass->rows[rank_] == rows && rows < total_of(pass->rows);
  });
}

int64_t Shares::batch_number() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(passes(), &LoaderPass::is_open) ? batches_ : 0;
}

}  // namespace lockstep::detail
