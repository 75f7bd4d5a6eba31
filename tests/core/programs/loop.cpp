#include "core/programs/loop.h"

namespace lockstep::test::programs {
namespace {

using Route = ZeroGrad::Route;
using Tensors = std::vector<Tensor>;

constexpr double kClipNorm = 0.3;

bool has_nan(const Batch& batch) {
  return std::ranges::any_of(
      batch, [](auto& micros) { return std::ranges::any_of(micros, &MicroBatch::has_nan); });
}

/// The user's side of a program, which is the same with and without lockstep.
class Loop {
 public:
  explicit Loop(const Program& program) : program_(program) {}
  virtual ~Loop() = default;

  Outcome run() {
    build_model(0);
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
      act(step);
    }
    return finish();
  }

 protected:
  virtual void attach() = 0;
  virtual void backward(const Batch& batch, bool syncs, bool perturbs) = 0;
  virtual void take_step(bool has_nan) = 0;
  virtual void unscale() {}
  virtual void resume() = 0;
  virtual void edit_on_one_rank(const Tensor& /*weight*/) {}
  virtual Outcome finish() = 0;

  void build_model(int seed) {
    torch::manual_seed(seed);
    model_ = std::make_shared<RandomModel>(program_);
  }

  // Adam's large eps keeps it from hiding the size of a gradient.
  torch::optim::AdamWOptions adamw_options() const {
    return torch::optim::AdamWOptions(0.05).eps(0.3).weight_decay(0.5);
  }

  /// Without repeats, and without the stem, which joins in a group of its own.
  Tensors parameters(bool with_stem) const {
    Tensors all;
    for (const auto& item : model_->named_parameters()) {
      const bool repeated = item.key().ends_with("tied");
      const bool left_out = item.key().starts_with("stem") && !with_stem;
      if (!repeated && !left_out && !item.key().ends_with("codes")) all.push_back(item.value());
    }
    return all;
  }

  void make_stock_optimizer() {
    const Tensors all = parameters(has_stem_group_);
    if (program_.adamw) {
      optimizer_ = std::make_unique<torch::optim::AdamW>(all, adamw_options());
    } else {
      optimizer_ = std::make_unique<torch::optim::SGD>(all, telling_sgd());
    }
  }

  /// Forward and backward, with the recovery from a failure.
  void run_micro_batch(const Tensor& rows, const MicroBatch& micro, bool uses_lockstep,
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
        model_->loss_sum(rows, micro, false, uses_lockstep);
      }
      const Tensor loss = model_->loss_sum(rows, micro, throws, uses_lockstep);
      if (!program_.autocast_in_backward) autocast.reset();
      backward(loss);
    };
    try {
      attempt(micro.throws_after.has_value());
    } catch (const PretendedFailure&) {
      if (micro.recovery == Recovery::retry) attempt(false);
    }
  }

  Tensor rows_of(const MicroBatch& micro) const {
    Tensor rows = numbers({micro.rows, kWidth}, micro.seed).to(dtype_of_weights(program_));
    if (micro.has_nan) rows[0][0].fill_(NAN);
    return rows;
  }

  /// While the result lives, the weights are those at which this rank takes its gradients.
  Scope perturb(int rank) const {
    const torch::NoGradGuard no_grad;
    const Tensor weight = parameters(false).front();
    const Tensor before = weight.clone();
    weight.add_(0.05 * (rank + 1));
    return {nullptr, [=](void*) { weight.detach().copy_(before); }};
  }

  const Program& program_;
  std::shared_ptr<RandomModel> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  bool has_stem_group_ = false;

 private:
  void zero_grad(const ZeroGrad& how) {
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

  Tensor target_of(const Step& step) const {
    const Tensors all = parameters(false);
    return all[step.target % all.size()];
  }

  void edit_gradient(const Step& step) {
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

  void add_stem_group() {
    has_stem_group_ = true;
    for (const Tensor& parameter : model_->stem->parameters()) parameter.set_requires_grad(true);
    std::unique_ptr<torch::optim::OptimizerOptions> options =
        std::make_unique<torch::optim::SGDOptions>(torch::optim::SGDOptions(0.1).momentum(0.5));
    if (program_.adamw) {
      options = std::make_unique<torch::optim::AdamWOptions>(adamw_options().betas({0.5, 0.9}));
    }
    optimizer_->add_param_group({model_->stem->parameters(), std::move(options)});
  }

  Tensor other_values(const Tensor& like, size_t seed) const {
    return (numbers(like.sizes(), seed) / 3).to(like.scalar_type());
  }

  void act(const Step& step) {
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
        for (const Tensor& each : real)
          values.push_back(other_values(each, values.size()).view(-1));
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

  Tensor held_gradient_;
};

class OneProcess final : public Loop {
 public:
  using Loop::Loop;

 private:
  using Buffers = std::map<std::string, Tensor>;

  Buffers read_buffers() const {
    Buffers copies;
    for (const auto& item : model_->named_buffers()) copies[item.key()] = item.value().clone();
    return copies;
  }

  void attach() override {
    if (buffers_.empty()) buffers_.assign(ranks(), read_buffers());
    if (program_.broadcast_buffers) buffers_.assign(ranks(), Buffers(buffers_[0]));
    after_last_reduction_ = buffers_;
    make_stock_optimizer();
  }

  void backward(const Batch& batch, bool syncs, bool perturbs) override {
    int64_t count = 0;
    std::optional<int> first_rank;
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const MicroBatch& micro : batch[rank]) {
        if (!micro.throws_after || micro.recovery == Recovery::retry) count += micro.rows;
      }
      if (!first_rank && (count > 0 || !program_.exact_form)) first_rank = rank;
    }
    const int64_t divisor = program_.exact_form ? count : ranks();
    const auto divide = [&](const Tensor& loss) {
      if (divisor > 0 || !syncs) (loss / std::max<int64_t>(divisor, 1)).backward();
    };
    // With SyncBatchNorm the ranks' rows make one batch. Otherwise each rank has its own buffers.
    for (int rank = 0; rank < (program_.sync_batch_norm ? 1 : ranks()); ++rank) {
      for (const auto& item : model_->named_buffers()) {
        item.value().set_data(buffers_[rank][item.key()].clone());
      }
      const Scope perturbed = perturbs ? perturb(rank) : nullptr;
      for (size_t index = 0; index < batch[rank].size(); ++index) {
        Tensors rows{rows_of(batch[rank][index])};
        for (int other = 1; program_.sync_batch_norm && other < ranks(); ++other) {
          rows.push_back(rows_of(batch[other][index]));
        }
        run_micro_batch(torch::cat(rows), batch[rank][index], /*uses_lockstep=*/false, divide);
      }
      buffers_[rank] = read_buffers();
    }
    if (program_.sync_batch_norm) buffers_.assign(ranks(), Buffers(buffers_[0]));
    if (syncs) end_reduction(first_rank.value_or(0));
  }

  void end_reduction(int first_rank) {
    if (program_.broadcast_buffers) buffers_.assign(ranks(), Buffers(buffers_[first_rank]));
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const auto& [name, values] : Buffers(buffers_[rank])) {
        if (!name.ends_with("running_mean") || values.isfinite().all().item<bool>()) continue;
        const std::string module = name.substr(0, name.rfind('.'));
        for (auto& [other, now] : buffers_[rank]) {
          if (other.starts_with(module)) now = after_last_reduction_[rank][other];
        }
      }
    }
    after_last_reduction_ = buffers_;
  }

  void take_step(bool has_nan) override {
    if (has_nan) return;
    if (program_.clips) torch::nn::utils::clip_grad_norm_(parameters(true), kClipNorm);
    optimizer_->step();
  }

  void resume() override {
    model_->zero_grad();
    after_last_reduction_ = buffers_;
  }

  Outcome finish() override {
    Outcome outcome = buffers_[rank()];
    for (const auto& item : model_->named_parameters()) outcome[item.key()] = item.value();
    return outcome;
  }

  /// Each rank's.
  std::vector<Buffers> buffers_;
  std::vector<Buffers> after_last_reduction_;
};

class OnRanks final : public Loop {
 public:
  using Loop::Loop;
  ~OnRanks() override { optimizer_.reset(); }

 private:
  void attach() override {
    optimizer_.reset();
    ddp_.reset();
    if (program_.sync_batch_norm) synchronize_batch_norm(group(), *model_);
    if (program_.checkpoints_activations) checkpoint_activations(*model_);
    ddp_.emplace(group(), *model_,
                 DataParallelOptions{.sharding = program_.sharding,
                                     .bucket_bytes = program_.bucket_bytes,
                                     .check_replicas_every = program_.check_replicas_every,
                                     .broadcast_buffers = program_.broadcast_buffers});
    if (program_.precision == Precision::fp16_scaled) {
      scaler_.emplace(group(), LossScalerOptions{.initial_scale = 64});
    }
    built_with_stem_ = has_stem_group_;
    StepOptions options{.quiet = true};
    if (program_.clips) options.clip_norm = kClipNorm;
    const Tensors all = parameters(has_stem_group_);
    if (program_.stock_optimizer) {
      make_stock_optimizer();
    } else if (program_.adamw) {
      optimizer_ = std::make_unique<AdamW>(*ddp_, all, adamw_options(), options);
    } else {
      optimizer_ = std::make_unique<SGD>(*ddp_, all, telling_sgd(), options);
    }
  }

  void backward(const Batch& batch, bool syncs, bool perturbs) override {
    const Scope perturbed = perturbs ? perturb(rank()) : nullptr;
    for (const MicroBatch& micro : batch[rank()]) {
      const Scope local = syncs && &micro == &batch[rank()].back() ? nullptr : ddp_->no_sync();
      run_micro_batch(rows_of(micro), micro, /*uses_lockstep=*/true, [&](const Tensor& sum) {
        const Tensor loss = scaler_ ? scaler_->scale(sum) : sum;
        program_.exact_form ? void(ddp_->backward(loss, micro.rows)) : loss.backward();
      });
    }
  }

  void unscale() override {
    if (scaler_) scaler_->unscale(*optimizer_);
  }

  void take_step(bool has_nan) override {
    if (program_.clips && program_.stock_optimizer && !has_nan) {
      unscale();
      torch::nn::utils::clip_grad_norm_(parameters(true), kClipNorm);
    }
    if (!scaler_) return void(optimizer_->step());
    scaler_->step(*optimizer_);
    scaler_->update();
  }

  void resume() override {
    const auto folder = scratch_folder();
    const auto with_checkpoints = [&](const std::function<void(Checkpoints&)>& work) {
      Checkpoints checkpoints(group(), folder);
      checkpoints.track("model", *model_);
      checkpoints.track("optimizer", *optimizer_);
      work(checkpoints);
      checkpoints.wait();
    };
    with_checkpoints([](Checkpoints& checkpoints) { checkpoints.save(1); });

    // The new process builds its optimizer as the old one did, and freezes what that had frozen.
    const std::shared_ptr<RandomModel> old = model_;
    const bool has_stem_group = std::exchange(has_stem_group_, built_with_stem_);
    build_model(1 + rank());
    for (const auto& item : model_->named_parameters()) {
      if (item.key().starts_with("stem") && !built_with_stem_) continue;
      item.value().set_requires_grad(old->named_parameters()[item.key()].requires_grad());
    }
    attach();
    has_stem_group_ = has_stem_group;
    with_checkpoints([](Checkpoints& checkpoints) { checkpoints.resume(); });
  }

  void edit_on_one_rank(const Tensor& weight) override {
    weight.set_data(whole_parameter(group(), weight) + (rank() == 1 ? 0.5 : 0.0));
    // Saving is where the drift has to show at the latest.
    save_weights(group(), *model_, scratch_folder() / "model.safetensors");
  }

  Outcome finish() override {
    Outcome outcome;
    for (const auto& [name, tensor] : nn::detail::state_of(*model_)) {
      outcome[name] = whole_parameter(group(), tensor).clone();
    }
    ddp_->check_replicas();
    return outcome;
  }

  std::optional<DistributedDataParallel> ddp_;
  std::optional<LossScaler> scaler_;
  bool built_with_stem_ = false;
};

}  // namespace

Outcome run_on_ranks(const Program& program) { return OnRanks(program).run(); }

Outcome run_in_one_process(const Program& program) { return OneProcess(program).run(); }

}  // namespace lockstep::test::programs
