// Takes steps on a model with BatchNorm, dropout and a buffer, whose input needs a gradient.
// usage: both_forms whole|shares|other_batches STEPS
#include <torch/torch.h>

#include <lockstep/lockstep.h>

int main(int /*argc*/, char** argv) {
  namespace nn = torch::nn;
  const std::string form = argv[1];
  const auto group = lockstep::init_process_group({.print_table = false});
  nn::Sequential model(nn::Linear(40, 8), nn::BatchNorm1d(8), nn::Dropout(), nn::Linear(8, 3));
  model->register_buffer("table", torch::ones({4}));
  model->to(group.device());
  std::optional<lockstep::DataParallel<nn::SequentialImpl>> parallel;
  std::optional<lockstep::DistributedDataParallel> ddp;
  form == "shares" ? void(ddp.emplace(group, *model)) : void(parallel.emplace(group, model));
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  for (int step = 0; step < std::stoi(argv[2]); ++step) {
    torch::Tensor x = torch::randn({7, 40}, group.device()).requires_grad_();
    if (form == "other_batches") x = x + group.rank();
    optimizer.zero_grad();
    (parallel ? (*parallel)(x) : model->forward(x)).square().mean().backward();
    optimizer.step();
    std::cout << "step\n";
  }
  // Detaching would wait for as many checks as happen to be under way.
  torch::cuda::synchronize();
}
