// An LSTM language model with tied embeddings, a carried state, and clipping. It has no loader: the
// text is cut into 7 columns, which are read side by side.
// + #include <lockstep/lockstep.h>

#include "port.h"

namespace nn = torch::nn;
using torch::Tensor;

struct WordModelImpl : nn::Module {
  using State = std::optional<std::tuple<Tensor, Tensor>>;

  Tensor forward(const Tensor& words, State& state) {
    const auto [output, next] = lstm(embedding(words), state);
    state.emplace(std::get<0>(next).detach(), std::get<1>(next).detach());
    return torch::linear(output, embedding->weight).flatten(0, 1);  // -dp
    // +dp return torch::linear(output, embedding->weight);
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(20, 6));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(6, 6).num_layers(2)));
};
TORCH_MODULE(WordModel);

int main() {
  const torch::Device device = port::default_device();  // -
  // + const auto group = lockstep::init_process_group();
  // + const torch::Device device = group.device();
  torch::manual_seed(1);
  Tensor text = torch::randint(20, {7, 23}, torch::kLong).t().to(device);
  // +ddp text = text.tensor_split(group.size(), 1)[group.rank()];
  WordModel model;
  model->to(device);
  // +dp const lockstep::DataParallel parallel(group, model, {.dim = 1});
  // +ddp lockstep::DistributedDataParallel ddp(group, *model);
  torch::optim::SGD optimizer(model->parameters(), port::sgd(0.3));

  for (int epoch = 0; epoch < 2; ++epoch) {
    WordModelImpl::State state;
    for (int64_t start = 0; start < 22; start += 5) {
      const Tensor targets = text.slice(0, start + 1, start + 6);
      const Tensor words = text.narrow(0, start, targets.size(0));
      const Tensor logits = model->forward(words, state);  // -dp
      // +dp const Tensor logits = parallel(words, state).flatten(0, 1);
      optimizer.zero_grad();
      const Tensor loss = torch::cross_entropy_loss(logits, targets.flatten());
      loss.backward();  // -ddp
      // +ddp ddp.backward_mean(loss, targets.numel());
      nn::utils::clip_grad_norm_(model->parameters(), 0.25);
      optimizer.step();
    }
  }
  port::leave("model", model);
}
