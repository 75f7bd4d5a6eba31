// Ported loops that go wrong in the usual ways, each with the right loop beside it.
// usage: mistakes NAME wrong|right
#include <random>
#include <thread>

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

void train_script(Job& job, const std::string& path, bool is_training) {
  job.model =
      nn::Sequential(lockstep::nn::ScriptModule(torch::jit::load(path, job.group.device())));
  job.model->train(is_training);
  job.train(job.loader(12),
            [&](const Tensor& x) { job.loss(x.repeat({1, 27}).view({-1, 3, 6, 6})).backward(); });
}
void traced_in_eval(Job& job) { train_script(job, "eval.pt", job.wrong); }
void traced_in_training(Job& job) {
  train_script(job, job.wrong ? "training.pt" : "scripted.pt", true);
}

struct Augmented : torch::data::Dataset<Augmented> {
  torch::data::Example<> get(size_t index) override {
    // Which of two workers draws first depends on the rank here, as it may in any program.
    std::this_thread::sleep_for(std::chrono::milliseconds(index / 6 % 2 == rank % 2 ? 5 : 0));
    return {torch::randn({4}), torch::zeros({})};
  }
  std::optional<size_t> size() const override { return 48; }

  size_t rank = 0;
};

// A single worker draws in a fixed order, even while dropout and its recomputation draw too.
void workers_that_draw(Job& job) {
  job.model =
      nn::Sequential(lockstep::nn::as_block(nn::Sequential(nn::Linear(4, 3), nn::Dropout())));
  job.model->to(job.group.device());
  lockstep::checkpoint_activations(*job.model);
  const lockstep::DataParallel parallel(job.group, job.model);
  Augmented data;
  data.rank = job.group.rank();
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      data.map(torch::data::transforms::Stack<>()),
      torch::data::DataLoaderOptions(6).workers(job.wrong ? 2 : 1));
  for (const auto& batch : *loader)
    parallel(batch.data.to(job.group.device())).square().mean().backward();
}

// Each rank prints a draw from before it takes shares, and one from afterwards.
void unseeded(Job& job) {
  const auto draw = [&] {
    return (torch::rand({}, at::kDouble) + torch::rand({}, job.group.device()).cpu())
        .item<double>();
  };
  {
    const lockstep::DataParallel parallel(job.group, job.model);
    const auto loader = torch::data::make_data_loader(job.data.stacked(), 6);
    for (const auto& batch : *loader) parallel(batch.data.to(job.group.device())).sum().backward();
  }
  const double before = draw();
  const DistributedDataParallel ddp(job.group, *job.model);
  std::cout << c10::str(std::to_string(before * 1e9), " ", std::to_string(draw() * 1e9), "\n");
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::map<std::string, void (*)(Job&)> all{
      {"split_after_seeding", split_after_seeding}, {"stock_loader", stock_loader},
      {"bypassed_block", bypassed_block},           {"lbfgs", lbfgs},
      {"traced_in_eval", traced_in_eval},           {"traced_in_training", traced_in_training},
      {"workers_that_draw", workers_that_draw},     {"unseeded", unseeded}};
  ProcessGroup group = lockstep::init_process_group({.print_table = false});
  if (argv[1] != std::string_view("unseeded")) torch::manual_seed(0);
  Job job(std::move(group), argv[2] == std::string_view("wrong"));
  all.at(argv[1])(job);
}
