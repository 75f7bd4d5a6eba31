#include "objective.h"

#include <fmt/format.h>

#include <lockstep/core/differentiable_collectives.h>

namespace lockstep::trainer::segment {

void Objective::declare(Keys& keys) {
  keys.add("segment.dice_weight", &dice_weight_).at_least(0);
  keys.add("segment.auxiliary_weight", &auxiliary_weight_).at_least(0);
  keys.add("segment.avg_non_ignore", &avg_non_ignore_);
  class_weights_.declare(keys);
}

void Objective::open(const Context& context, const SceneData& data, int64_t num_classes) {
  context_ = &context;
  binary_ = num_classes == 1;
  if (!context.trains()) return;
  const Config& config = context.config();
  class_weights_.resolve(config, data.classes, [&] {
    std::vector<int64_t> pixels = data.count(config, *data.train->scenes);
    pixels.pop_back();  // the ignored ones
    return pixels;
  });
  const int64_t ranks = context.group().size();
  const int64_t share =
      (std::min(config.get<int64_t>("train.batch_size"), data.train->size()) + ranks - 1) / ranks;
  const auto& limit = config.get<std::optional<int64_t>>("train.micro_batch_size");
  if (dice_weight_ > 0 && !binary_ && limit.value_or(share) < share) {
    config.refuse("train.micro_batch_size",
                  fmt::format("the Dice of several classes spans the whole batch, so micro-batches "
                              "would change it. Raise this to {}, use more ranks or "
                              "train.activation_checkpointing, or set segment.dice_weight to 0.",
                              share));
  }
}

LossSums Objective::sums(const at::Tensor& logits, const at::Tensor& labels, bool training) {
  const at::Tensor of_class = training ? class_weights_.beside(logits) : at::Tensor();
  const at::Tensor places = labels.unsqueeze(1);
  const at::Tensor labelled = places != kIgnored;
  const auto over_pixels = [](const at::Tensor& x) { return x.sum({2, 3}); };
  LossSums sums;

  if (binary_) {
    const at::Tensor truth = (places == 1).to(at::kFloat);
    at::Tensor weights = labelled.to(at::kFloat);
    if (of_class.defined()) weights = weights * at::lerp(of_class[0], of_class[1], truth);
    sums.cross_entropy =
        at::binary_cross_entropy_with_logits(logits, truth, weights, {}, at::Reduction::Sum);
    if (dice_weight_ == 0) return sums;
    const at::Tensor said = logits.sigmoid() * labelled;
    sums.dice = at::stack({over_pixels(said * truth), over_pixels(said) + over_pixels(truth)}, 1);
    return sums;
  }

  // Unreduced, because the operator's own sum is a plain loop in fp32 on the CPU.
  const at::Tensor log_probs = logits.log_softmax(1);
  sums.cross_entropy =
      at::nll_loss2d(log_probs, labels.to(at::kLong), of_class, at::Reduction::None, kIgnored)
          .sum();
  if (dice_weight_ == 0) return sums;
  const at::Tensor truth = places == at::arange(logits.size(1), labels.options()).view({-1, 1, 1});
  const at::Tensor said = log_probs.exp() * labelled;
  sums.dice =
      at::stack({over_pixels(said * truth), over_pixels(said.square()) + over_pixels(truth)}, 1);
  return sums;
}

// The trainer divides by the sum of all weights. So a term that is a mean already is multiplied by
// its part of that sum, and stays exact however the batch is split.
Loss Objective::loss(const LossSums& sums, const at::Tensor& pixels, const at::Tensor& of_step,
                     bool training) const {
  const auto counted = [&](const at::Tensor& rows) {
    return (avg_non_ignore_ ? rows.slice(1, 0, -1) : rows).sum(0);
  };
  const auto weight_of = [&](const at::Tensor& rows) {
    const bool weighs = training && avg_non_ignore_ && !class_weights_.values().empty();
    return (weighs ? counted(rows) * at::tensor(class_weights_.values(), at::kDouble)
                   : counted(rows))
        .sum()
        .item<double>();
  };
  Loss loss{sums.cross_entropy, counted(pixels).sum().item<int64_t>(), weight_of(pixels)};
  if (dice_weight_ == 0) return loss;

  const auto one_less_dice = [](const at::Tensor& both, double smoothing) {
    return 1 - ((2 * both.select(-2, 0)) + smoothing) / (both.select(-2, 1) + smoothing);
  };
  const ProcessGroup& group = context_->group();
  const bool is_alone = context_->command() == Command::check;
  if (binary_) {
    const double for_each_image =
        is_alone ? 1
                 : group.reduce(weight_of(of_step)) /
                       std::max(group.reduce(static_cast<double>(of_step.size(0))), 1.0);
    loss.sum = loss.sum + dice_weight_ * for_each_image * one_less_dice(sums.dice, 1).sum();
    return loss;
  }
  const at::Tensor of_batch =
      is_alone ? sums.dice.sum(0) : sum_with_gradient(group, sums.dice.sum(0));
  loss.sum = loss.sum + dice_weight_ * *loss.weight * one_less_dice(of_batch, 1e-5).mean();
  return loss;
}

}  // namespace lockstep::trainer::segment
