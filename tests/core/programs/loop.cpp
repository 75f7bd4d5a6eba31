#include "core/programs/loop.h"

namespace lockstep::test::programs {
namespace {

using Route = ZeroGrad::Route;

bool has_nan(const Batch& batch) {
  return std::ranges::any_of(
      batch, [](auto& micros) { return std::ranges::any_of(micros, &MicroBatch::has_nan); });
}

}  // namespace

Outcome Loop::run() {
  build_model(0);
  critic_ = torch::nn::Linear(3, 2);
  critic_->to(group().device(), dtype_of_weights(program_));
  attach();
  for (const Step& step : program_.steps) {
    zero_grad(step.zero_grad);
    if (step.abandoned) {
      backward(step.abandoned->first, /*syncs=*/false, /*perturbs=*/false);
      zero_grad(step.abandoned->second);
    }
    backward(step.batch, /*syncs=*/true, step.perturbs);
    edit_gradient(step);
    if (step.takes_step) take_step(has_nan(step.batch));
    step_critic(has_nan(step.batch));
    act(step);
  }
  Outcome outcome = finish();
  outcome["critic"] = critic_->weight;
  outcome.merge(metrics_);
  return outcome;
}

void Loop::step_critic(bool has_nan) {
  const double rate = program_.precision == Precision::fp16_scaled ? 0 : 0.05;
  if (!has_nan) torch::optim::SGD(critic_->parameters(), rate).step();
  critic_->zero_grad();
}

void Loop::note(const Tensor& metric) {
  if (!program_.data_parallel) return;
  metrics_["metric " + std::to_string(metrics_.size())] = metric.detach().nan_to_num(0, 0, 0);
}

Tensor Loop::loss_of(const Tensor& input, const MicroBatch& micro, bool throws) {
  auto [outputs, terms] = forward(input, micro, throws);
  note(outputs.cumsum(0));
  const Tensor of_rows = (outputs - 0.5).square().sum(1);
  const auto energy_of = [&](Loss loss) {
    if (loss == Loss::mean) return of_rows.mean();
    if (loss == Loss::pairs) return outputs.mm(outputs.t()).logsumexp(1).mean();
    if (loss == Loss::worst_row) return of_rows.max();
    if (loss == Loss::through_a_critic) return criticize(outputs).tanh().cumsum(0).square().mean();
    return of_rows.sum();
  };
  const Tensor energy = energy_of(micro.loss);
  if (micro.double_backward && input.requires_grad())
    terms.push_back(torch::autograd::grad({energy}, {input}, {}, true, true)[0].square());
  Tensor loss = energy;
  for (const Tensor& term : terms) loss = loss + term.sum();
  return loss / 4;
}

void Loop::build_model(int seed) {
  torch::manual_seed(seed);
  model_ = std::make_shared<RandomModel>(program_);
}

// Adam's large eps keeps it from hiding the size of a gradient.
torch::optim::AdamWOptions Loop::adamw_options() const {
  return torch::optim::AdamWOptions(0.05).eps(0.3).weight_decay(0.5);
}

Tensors Loop::parameters(bool with_stem) const {
  Tensors all;
  for (const auto& item : model_->named_parameters()) {
    const bool repeated = item.key().ends_with("tied");
    const bool left_out = item.key().starts_with("stem") && !with_stem;
    if (!repeated && !left_out && !item.key().ends_with("codes")) all.push_back(item.value());
  }
  return all;
}

void Loop::make_stock_optimizer() {
  const Tensors all = parameters(has_stem_group_);
  if (program_.adamw) {
    optimizer_ = std::make_unique<torch::optim::AdamW>(all, adamw_options());
  } else {
    optimizer_ = std::make_unique<torch::optim::SGD>(all, telling_sgd());
  }
}

void Loop::run_micro_batch(const Tensor& rows, const MicroBatch& micro,
                           const std::function<void(const Tensor&)>& backward) {
  const auto attempt = [&](bool throws) {
    std::optional<Autocast> autocast;
    if (program_.precision >= Precision::bf16_autocast) {
      const bool bf16 = program_.precision == Precision::bf16_autocast;
      autocast.emplace(group().device(), bf16 ? at::kBFloat16 : at::kHalf);
    }
    torch::manual_seed(micro.seed);
    if (program_.samples_first) {
      const torch::NoGradGuard no_grad;
      loss_of(rows, micro, false);
    }
    // With frozen weights, the loss might otherwise have no graph.
    const bool has_graph = micro.input_requires_grad || program_.does(Action::toggle_frozen);
    const Tensor input = rows.detach().requires_grad_(has_graph);
    const Tensor loss = loss_of(input, micro, throws);
    if (!program_.autocast_in_backward) autocast.reset();
    backward(loss);
    if (has_graph && !micro.has_nan && program_.precision != Precision::fp16_scaled)
      note(input.grad());
  };
  try {
    attempt(micro.throws_after.has_value());
  } catch (const PretendedFailure&) {
    if (micro.recovery == Recovery::retry) attempt(false);
  }
}

Tensor Loop::rows_of(const MicroBatch& micro) const {
  Tensor rows = numbers({micro.rows, kWidth}, micro.seed).to(dtype_of_weights(program_));
  if (micro.has_nan) rows[0][0].fill_(NAN);
  return rows;
}

Scope Loop::perturb(int rank) const {
  const torch::NoGradGuard no_grad;
  const Tensor weight = parameters(false).front();
  const Tensor before = weight.clone();
  weight.add_(0.05 * (rank + 1));
  return {nullptr, [=](void*) { weight.detach().copy_(before); }};
}

void Loop::zero_grad(const ZeroGrad& how) {
  auto* const ours = dynamic_cast<Optimizer*>(optimizer_.get());
  if (how.route == Route::optimizer && ours != nullptr) {
    ours->zero_grad(how.set_to_none);
  } else if (how.route == Route::optimizer || how.route == Route::base_class) {
    optimizer_->zero_grad(how.set_to_none);
  } else if (how.route == Route::module) {
    model_->zero_grad(how.set_to_none);
  } else if (how.route == Route::data) {
    for (const Tensor& parameter : parameters(true)) {
      if (parameter.grad().defined()) parameter.grad().data().zero_();
    }
  }
  // A gradient that is still in use would be zeroed, or added to, as well.
  if (!how.set_to_none || how.route >= Route::data) held_gradient_.reset();
}

Tensor Loop::target_of(const Step& step) const {
  const Tensors all = parameters(false);
  return all[step.target % all.size()];
}

void Loop::edit_gradient(const Step& step) {
  const Tensor target = target_of(step);
  Tensor& gradient = target.mutable_grad();
  const Tensor held = std::exchange(held_gradient_, {});
  if (step.gradient_edit != GradientEdit::none) unscale();
  switch (step.gradient_edit) {
    case GradientEdit::scale:
      if (gradient.defined()) gradient.mul_(2);
      break;
    case GradientEdit::scale_through_data:
      if (gradient.defined()) gradient.data().mul_(2);
      break;
    case GradientEdit::replace:
      gradient = torch::full_like(target, 0.25);
      break;
    case GradientEdit::drop:
      gradient.reset();
      break;
    case GradientEdit::clip:
      torch::nn::utils::clip_grad_norm_(parameters(true), kClipNorm);
      break;
    case GradientEdit::add_the_one_before:
      if (const Tensor& first = parameters(false).front().grad();
          held.defined() && first.defined()) {
        first.add_(held);
      }
      break;
    default:
      break;
  }
  const bool can_be_read = !program_.is_sharded() && !has_nan(step.batch);
  if (can_be_read) held_gradient_ = parameters(false).front().grad();
}

void Loop::add_stem_group() {
  has_stem_group_ = true;
  for (const Tensor& parameter : model_->stem->parameters()) parameter.set_requires_grad(true);
  std::unique_ptr<torch::optim::OptimizerOptions> options =
      std::make_unique<torch::optim::SGDOptions>(torch::optim::SGDOptions(0.1).momentum(0.5));
  if (program_.adamw) {
    options = std::make_unique<torch::optim::AdamWOptions>(adamw_options().betas({0.5, 0.9}));
  }
  optimizer_->add_param_group({model_->stem->parameters(), std::move(options)});
}

Tensor Loop::other_values(const Tensor& like, size_t seed) const {
  return (numbers(like.sizes(), seed) / 3).to(like.scalar_type());
}

void Loop::act(const Step& step) {
  const Tensor target = target_of(step);
  const torch::NoGradGuard no_grad;
  switch (step.action) {
    case Action::clamp:
      if (!target.is_complex()) target.clamp_(-0.1, 0.1);
      break;
    case Action::scale_through_data:
      target.data().mul_(0.25);
      break;
    case Action::set_data:
      target.set_data(other_values(target, step.target));
      break;
    case Action::transpose_memory:
      target.set_data(other_values(target, step.target).t().contiguous().t());
      break;
    case Action::flatten_weights: {
      Tensors real = parameters(true);
      std::erase_if(real, [](const Tensor& each) { return each.is_complex(); });
      Tensors values;
      for (const Tensor& each : real) values.push_back(other_values(each, values.size()).view(-1));
      torch::nn::utils::vector_to_parameters(torch::cat(values), real);
      break;
    }
    case Action::share_storage: {
      const auto named = model_->named_parameters();
      const Tensor values = other_values(named["0.up.bias"], step.target);
      named["0.up.bias"].set_data(values);
      named["0.down.bias"].set_data(values);
      break;
    }
    case Action::fill:
      nn::fill(
          *model_,
          [&, named = model_->named_parameters()](const std::string& name) {
            return name.ends_with("weight") ? other_values(named[name], name.size()) : Tensor();
          },
          group().device());
      break;
    case Action::torch_save_and_load: {
      std::stringstream file;
      torch::save(model_->named_modules("", false)["0.down"], file);
      auto other = model_->named_modules("", false)["0.up"];
      torch::load(other, file, group().device());
      break;
    }
    case Action::toggle_frozen:
      target.set_requires_grad(!target.requires_grad());
      break;
    case Action::add_param_group:
      add_stem_group();
      break;
    case Action::resume:
      resume();
      break;
    case Action::attach_again:
      model_->zero_grad();
      attach();
      break;
    case Action::edit_on_one_rank:
      edit_on_one_rank(target);
      break;
    default:
      break;
  }
}

}  // namespace lockstep::test::programs
