// Ported loops that go wrong in the usual ways, each with the right loop beside it.
// usage: mistakes NAME wrong|right
#include <random>

#include <torch/script.h>

#include <lockstep/lockstep.h>

#include "port.h"

namespace {

namespace nn = torch::nn;
using lockstep::DistributedDataParallel;
using lockstep::ProcessGroup;
using torch::Tensor;
using torch::data::samplers::RandomSampler;

struct Job {
  Job(ProcessGroup joined, bool wrong) : group(std::move(joined)), wrong(wrong) {
    model->to(group.device());
  }

  Tensor output(const Tensor& rows) { return model->forward(rows.to(group.device())); }
  Tensor loss(const Tensor& rows) { return output(rows).square().mean(); }

  template <class Loader>
  void train(Loader loader, const std::function<void(const Tensor&)>& backward = {}) {
    DistributedDataParallel ddp(group, *model);
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (auto& batch : *loader) {
        model->zero_grad();
        backward ? backward(batch.data)
                 : void(ddp.backward_mean(loss(batch.data), batch.data.size(0)));
      }
    }
  }

  auto loader(size_t batch_size) const {
    return lockstep::make_data_loader(group, data.stacked(), RandomSampler(24), batch_size);
  }

  ProcessGroup group;
  bool wrong;
  nn::Sequential model{nn::Linear(4, 3)};
  Tensor inputs = torch::randn({24, 4});
  port::Pairs data{inputs, torch::arange(24)};
};

void unequal_shares(Job& job) {
  // An uneven pass without a backward, as in evaluation, counts for nothing.
  const auto evaluation = job.loader(7);
  for (auto& batch : *evaluation) job.loss(batch.data);
  job.train(job.loader(job.wrong ? 7 : 6), [&](const Tensor& x) { job.loss(x).backward(); });
  job.train(job.loader(7));
}

void local_batch_norm(Job& job) {
  job.model->push_back(nn::BatchNorm1d(3));
  job.model->push_back(lockstep::nn::BatchNorm(3));
  job.model->push_back(nn::Linear(3, 2));
  job.model->to(job.group.device());
  job.model->eval();
  job.train(job.loader(12));
  job.model->train();
  if (!job.wrong) lockstep::synchronize_batch_norm(job.group, *job.model);
  job.train(job.loader(12));
}

void gather_without_gradient(Job& job) {
  job.train(job.loader(7), [&](const Tensor& x) {
    const Tensor own = job.output(x);
    job.group.all_gather(own.detach());
    std::vector<Tensor> parts = job.wrong ? job.group.all_gather(own) : std::vector<Tensor>();
    if (job.wrong) parts[job.group.rank()] = own;
    const Tensor all = job.wrong ? torch::cat(parts) : gather_with_gradient(job.group, own);
    all.mm(all.t()).logsumexp(1).mean().backward();
  });
}

void dice_beside_a_mean(Job& job) {
  job.train(job.loader(7), [&](const Tensor& x) {
    const Tensor own = job.output(x);
    const Tensor whole = sum_with_gradient(job.group, own.sigmoid().sum()).sqrt();
    (job.wrong ? whole + own.square().mean() : whole).backward();
  });
}

void bypassed_block(Job& job) {
  const auto block = lockstep::nn::as_block(nn::Linear(4, 3));
  job.model = nn::Sequential(block);
  job.model->to(job.group.device());
  lockstep::checkpoint_activations(*job.model);
  job.train(job.loader(6), [&](const Tensor& x) {
    const Tensor rows = x.to(job.group.device());
    (job.wrong ? block.ptr()->as<nn::Linear>()->forward(rows) : job.output(x))
        .square()
        .mean()
        .backward();
  });
}

struct Noisy : torch::data::Dataset<Noisy> {
  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {rows[row] + torch::randn({4}), torch::tensor(std::random_device()() % 1000 * 1.0)};
  }
  std::optional<size_t> size() const override { return rows.size(0); }

  Tensor rows;
};

// The first loader gives each rank a seed of its own.
void split_after_seeding(Job& job) {
  if (job.wrong) job.loader(6);
  Noisy part;
  part.rows = job.inputs.index({torch::randperm(24).narrow(0, 0, 18)});
  for (int count = 0; count < 2; ++count) {
    job.train(
        lockstep::make_data_loader(job.group, part.map(torch::data::transforms::Stack<>()), 6));
  }
}

void stock_loader(Job& job) {
  job.wrong ? job.train(torch::data::make_data_loader(job.data.stacked(), 6))
            : job.train(job.loader(6));
}

// Rank 0 prints the losses of LBFGS's steps, and those of one process.
void lbfgs(Job& job) {
  const Tensor inputs = job.inputs.narrow(0, 0, 23).to(torch::kDouble);
  job.model->push_back(nn::Tanh());
  job.model->to(torch::kDouble);
  const auto alone = std::dynamic_pointer_cast<nn::SequentialImpl>(job.model->clone());
  const auto loss_of = [&](nn::SequentialImpl& model, const Tensor& rows) {
    const Tensor x = rows.to(job.group.device());
    return (model.forward(x) - x.slice(1, 0, 3).sin()).square().mean();
  };
  const auto options = torch::optim::LBFGSOptions(1).max_iter(5).line_search_fn("strong_wolfe");
  DistributedDataParallel ddp(job.group, *job.model);
  torch::optim::LBFGS ours(job.model->parameters(), options);
  torch::optim::LBFGS its(alone->parameters(), options);
  const Tensor own = inputs.tensor_split(job.group.size())[job.group.rank()];
  for (int step = 0; step < 4; ++step) {
    const Tensor found = ours.step([&] {
      ours.zero_grad();
      const Tensor loss = loss_of(*job.model, own);
      const Tensor of_all = ddp.backward_mean(loss, own.size(0));
      return job.wrong ? loss : of_all;
    });
    const Tensor expected = its.step([&] {
      its.zero_grad();
      Tensor loss = loss_of(*alone, inputs);
      loss.backward();
      return loss;
    });
    if (job.group.rank() > 0) continue;
    std::cout << std::setprecision(12) << found.item<double>() << ' ' << expected.item<double>()
              << '\n';
  }
}

void traced(Job& job) {
  job.model = nn::Sequential(lockstep::nn::ScriptModule(
      torch::jit::load(job.wrong ? "traced.pt" : "scripted.pt", job.group.device())));
  job.model->train();
  if (!job.wrong) lockstep::synchronize_batch_norm(job.group, *job.model);
  job.train(job.loader(12),
            [&](const Tensor& x) { job.loss(x.repeat({1, 27}).view({-1, 3, 6, 6})).backward(); });
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::map<std::string, void (*)(Job&)> all{
      {"unequal_shares", unequal_shares},
      {"local_batch_norm", local_batch_norm},
      {"gather_without_gradient", gather_without_gradient},
      {"split_after_seeding", split_after_seeding},
      {"stock_loader", stock_loader},
      {"dice_beside_a_mean", dice_beside_a_mean},
      {"bypassed_block", bypassed_block},
      {"lbfgs", lbfgs},
      {"traced", traced}};
  ProcessGroup group = lockstep::init_process_group({.print_table = false});
  torch::manual_seed(0);
  Job job(std::move(group), argv[2] == std::string_view("wrong"));
  all.at(argv[1])(job);
}
