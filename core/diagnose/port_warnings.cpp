#include "port_warnings.h"

#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/engine.h>

namespace lockstep::detail {

void PortWarnings::after_backward(bool is_plain) {
  const int ranks = communicator_.size();
  const std::string_view node = std::exchange(whole_batch_node_, {});
  if (!is_plain || batch_size_ % ranks == 0) return;
  if (!node.empty() && !backward_also_goes_around(node)) return;
  communicator_.warn_once(
      "shares", fmt::format("a batch of {} does not split evenly over {} ranks, so loss.backward() "
                            "weighs its samples unequally. Call ddp.backward_mean(loss, rows) with "
                            "this rank's number of rows.",
                            batch_size_, ranks));
}

void SameBatchCheck::inspect(const at::Tensor& gradients) {
  if (reductions_left_ == 0) return;
  moments_.push_back(at::stack({gradients.sum(), gradients.norm()}).to(at::kDouble));
}

void SameBatchCheck::conclude(Communicator& communicator, Site site) {
  if (reductions_left_ == 0) return;
  const std::vector<at::Tensor> moments = std::exchange(moments_, {});
  const at::Tensor own =
      moments.empty() ? at::zeros({2}, at::kDouble) : at::stack(moments).abs().sum(0).cpu();
  const double sum = own[0].item<double>();
  const double norm = own[1].item<double>();
  const auto all = communicator.gather({.operation = "comparing the batches", .site = site},
                                       wire::pack(sum, norm));
  double first_sum = 0;
  double first_norm = 0;
  wire::unpack(all[0], first_sum, first_norm);
  // A GPU's rounding varies from run to run.
  const auto is_like_first = [&](const std::string& message) {
    double its_sum = 0;
    double its_norm = 0;
    wire::unpack(message, its_sum, its_norm);
    return std::abs(its_norm - first_norm) < 1e-6 * first_norm &&
           std::abs(its_sum - first_sum) < 1e-6 * (first_sum + first_norm);
  };
  const bool same = all.size() > 1 && std::ranges::all_of(all, is_like_first);
  reductions_left_ = same ? reductions_left_ - 1 : 0;
  if (!same || reductions_left_ > 0) return;
  communicator.warn_once(
      "same batch",
      "all ranks compute the same gradients, so they seem to be feeding the same batch, and more "
      "ranks gain nothing. Use lockstep::make_data_loader, or take each rank's rows with "
      "share_of.");
}

}  // namespace lockstep::detail
