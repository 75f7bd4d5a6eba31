#include "shares.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include <c10/core/GradMode.h>

namespace lockstep::detail {
namespace {

int64_t total_of(const std::vector<int64_t>& rows) { return std::reduce(rows.begin(), rows.end()); }

void keep_latest(LoaderPass& pass, int64_t batches) {
  for (auto& [rows, count] : std::views::reverse(pass.splits)) {
    count = std::min(count, batches);
    batches -= count;
  }
  std::erase_if(pass.splits, [](const auto& split) { return split.second == 0; });
}

}  // namespace

// A loop that reads ahead still has a batch to train on.
void LoaderPass::complete() {
  is_complete = true;
  is_open = is_open && depth > 1;
  if (is_open) keep_latest(*this, std::max(unused, depth - 1));
}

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
  const bool is_even = std::ranges::count(rows, rows[0]) == std::ssize(rows);
  const std::vector<int64_t> split = is_even ? std::vector<int64_t>() : rows;
  if (pass->splits.empty() || pass->splits.back().first != split)
    pass->splits.emplace_back(split, 0);
  ++pass->splits.back().second;
  keep_latest(*pass, std::max(++pass->unused, pass->depth));
  pass->rows = std::move(rows);
  pass->had_gradients = c10::GradMode::is_enabled();
}

void Shares::consume() {
  const std::scoped_lock lock(mutex_);
  for (const auto& pass : passes()) {
    if (pass->depth == 0) pass->depth = pass->unused;
    pass->unused = 0;
  }
}

std::optional<double> Shares::weight() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<LoaderPass>> candidates = passes();
  // A batch that no backward has used goes before one that has been used, and one for training goes
  // before one for evaluation.
  const auto priority = [](const auto& pass) {
    return std::tuple(pass->is_open, pass->had_gradients, pass->is_open && pass->unused > 0);
  };
  if (candidates.empty()) return 1;
  const auto best = priority(*std::ranges::max_element(candidates, {}, priority));
  std::erase_if(candidates, [&](const auto& pass) { return priority(pass) != best; });

  if (const LoaderPass& latest = *candidates.back(); !latest.is_open) {
    // The program may have taken batches out of the loop, to train on them now.
    const bool may_be_kept = latest.had_gradients && (latest.unused > 0 || !latest.is_complete);
    const auto is_even = [](const auto& split) { return split.first.empty(); };
    return may_be_kept && !std::ranges::all_of(latest.splits, is_even) ? std::nullopt
                                                                       : std::optional(1.0);
  }
  std::set<std::vector<int64_t>> splits;
  for (const auto& pass : candidates) {
    for (const auto& [rows, count] : pass->splits) splits.insert(rows);
  }
  if (splits.size() > 1) return {};
  if (splits.empty() || splits.begin()->empty()) return 1;
  const std::vector<int64_t>& rows = *splits.begin();
  return static_cast<double>(rows[rank_] * std::ssize(rows)) / static_cast<double>(total_of(rows));
}

double Shares::require(std::optional<double> weight) {
  if (weight) return *weight;
  throw std::invalid_argument(
      "loss.backward() cannot weigh the ranks by their rows, since it is not clear which batch the "
      "loss comes from: the loaders have handed out several that are split differently, or their "
      "loop has ended. Call ddp.backward_mean(loss, rows).");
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
