#include "core/programs/loop.h"

namespace lockstep::test::programs {
namespace {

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
    StepOptions options;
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
    // After a backward that threw, `.grad` is hidden. With sharding the step itself reduces it.
    const MicroBatch& last = batch[rank()].back();
    const bool gave_up = syncs && last.throws_after && last.recovery == Recovery::go_on;
    if (gave_up && !program_.is_sharded()) ddp_->backward({}, 0);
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
    for (const auto& [name, tensor] : nn::detail::state_dict(*model_)) {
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

}  // namespace lockstep::test::programs
