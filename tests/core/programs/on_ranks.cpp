#include <lockstep/core/backward/reducer.h>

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
    parallel_.reset();
    with_shares_.reset();
    if (program_.checkpoints_activations) checkpoint_activations(*model_);
    const DataParallelOptions attaching{.sharding = program_.sharding,
                                        .bucket_bytes = program_.bucket_bytes,
                                        .check_replicas_every = program_.check_replicas_every,
                                        .broadcast_buffers = program_.broadcast_buffers,
                                        .sync_batch_norm = program_.sync_batch_norm};
    ddp_ =
        program_.data_parallel
            ? static_cast<DistributedDataParallel*>(&parallel_.emplace(group(), model_, attaching))
            : &with_shares_.emplace(group(), *model_, attaching);
    if (program_.data_parallel && !parallel_critic_) parallel_critic_.emplace(group(), critic_);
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

  RandomModel::Outputs forward(const Tensor& input, const MicroBatch& micro, bool throws) override {
    return parallel_ ? (*parallel_)(input, micro, throws, /*uses_lockstep=*/true)
                     : model_->forward(input, micro, throws, /*uses_lockstep=*/true);
  }

  Tensor criticize(const Tensor& outputs) override { return (*parallel_critic_)(outputs); }

  void backward(const Batch& batch, bool syncs, bool perturbs) override {
    const Scope perturbed = perturbs ? perturb(rank()) : nullptr;
    const std::vector<MicroBatch>& micros = batch[parallel_ ? 0 : rank()];
    for (const MicroBatch& micro : micros) {
      const bool is_local = !program_.syncs_every_backward && !(syncs && &micro == &micros.back());
      const Scope local = is_local ? ddp_->no_sync() : nullptr;
      run_micro_batch(rows_of(micro), micro, [&](const Tensor& sum) {
        const Tensor loss = scaler_ ? scaler_->scale(sum) : sum;
        program_.exact_form ? void(ddp_->backward(loss, micro.rows)) : loss.backward();
      });
    }
    // After a backward that threw, `.grad` is hidden. With sharding the step itself reduces it.
    const MicroBatch& last = micros.back();
    const bool gave_up = last.throws_after && last.recovery == Recovery::go_on;
    if (gave_up && (syncs || program_.syncs_every_backward) && !program_.is_sharded())
      ddp_->backward({}, 0);
    if (parallel_critic_ && parallel_critic_->reducer()->interrupted())
      parallel_critic_->backward({}, 0);
  }

  void unscale() override {
    if (scaler_) scaler_->unscale(*optimizer_);
  }

  void take_step(bool has_nan) override {
    if (program_.clips && program_.stock_optimizer && !has_nan) {
      unscale();
      torch::nn::utils::clip_grad_norm_(parameters(true), kClipNorm);
    }
    if (!scaler_ && program_.stock_optimizer && has_nan) return;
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

  std::optional<DistributedDataParallel> with_shares_;
  std::optional<DataParallel<RandomModel>> parallel_;
  std::optional<DataParallel<torch::nn::LinearImpl>> parallel_critic_;
  DistributedDataParallel* ddp_ = nullptr;
  std::optional<LossScaler> scaler_;
  bool built_with_stem_ = false;
};

}  // namespace

Outcome run_on_ranks(const Program& program) { return OnRanks(program).run(); }

}  // namespace lockstep::test::programs
