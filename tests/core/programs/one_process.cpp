#include "core/programs/loop.h"

namespace lockstep::test::programs {
namespace {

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
    if (program_.shares_buffers()) buffers_.assign(ranks(), Buffers(buffers_[0]));
    after_last_reduction_ = buffers_;
    make_stock_optimizer();
  }

  RandomModel::Outputs forward(const Tensor& input, const MicroBatch& micro, bool throws) override {
    return model_->forward(input, micro, throws, /*uses_lockstep=*/false);
  }

  // This is the very loop that runs on `DataParallel`, apart from the buffers after a NaN.
  void backward_on_whole_batches(const std::vector<MicroBatch>& micros, bool syncs) {
    for (const MicroBatch& micro : micros) {
      for (const auto& item : model_->named_buffers())
        item.value().set_data(buffers_[0][item.key()].clone());
      run_micro_batch(rows_of(micro), micro, [](const Tensor& loss) { loss.backward(); });
      buffers_.assign(ranks(), read_buffers());
      if (program_.syncs_every_backward || (syncs && &micro == &micros.back())) end_reduction(0);
    }
  }

  void backward(const Batch& batch, bool syncs, bool perturbs) override {
    if (program_.data_parallel) return backward_on_whole_batches(batch[0], syncs);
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
        run_micro_batch(torch::cat(rows), batch[rank][index], divide);
      }
      buffers_[rank] = read_buffers();
    }
    if (program_.sync_batch_norm) buffers_.assign(ranks(), Buffers(buffers_[0]));
    if (syncs) end_reduction(first_rank.value_or(0));
  }

  void end_reduction(int first_rank) {
    if (program_.shares_buffers()) buffers_.assign(ranks(), Buffers(buffers_[first_rank]));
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

}  // namespace

Outcome run_in_one_process(const Program& program) { return OneProcess(program).run(); }

}  // namespace lockstep::test::programs
