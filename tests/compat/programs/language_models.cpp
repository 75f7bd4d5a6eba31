// Llama and Qwen2 against the logits that transformers gave, and LoRA against its formula.
#include <lockstep/models/causal_lm.h>
#include <lockstep/models/lora.h>

#include "net.h"

namespace compat {
namespace {

using lockstep::models::CausalLm;
using lockstep::models::CausalLmImpl;
using lockstep::models::Lora;

void check_family(const fs::path& inputs, const std::string& family) {
  const lockstep::models::CausalLmOptions options =
      lockstep::models::read_causal_lm_config(inputs / family);
  CausalLm lm(options);
  const io::TensorFile weights = lockstep::models::open_causal_lm_weights(inputs / family);
  nn::fill(*lm, lockstep::match_weights(*lm, weights).weights);
  expect(lm->options().vocabulary == 24 && lm->options().tied_embeddings == (family == "qwen2"));
  expect(lm->modules()[0]->as<CausalLm>() == lm.get());
  expect(lm->named_modules()["model.layers.0.mlp.up_proj"]->as<nn::Linear>() != nullptr);

  const io::TensorFile known = io::open_safetensors(inputs / "logits.safetensors");
  const Tensor tokens = known.at("tokens").read();
  const Tensor logits = known.at(family).read();
  expect_close(lm->forward(tokens), logits);

  static_assert(CausalLmImpl::kIgnored == -100);
  const Tensor labels = tokens.clone();
  labels.select(1, 2).fill_(CausalLmImpl::kIgnored);
  const Tensor wanted = logits.log_softmax(2).roll(1, 1).gather(2, tokens.unsqueeze(2)).squeeze(2);
  wanted.select(1, 0).zero_();
  wanted.select(1, 2).zero_();
  expect_close(lm->log_probs(tokens, labels), wanted);
}

void check_lora() {
  Net net = make_net();
  const Tensor before = net(rows(0));
  const Lora lora(*net, {.rank = 2, .alpha = 3, .targets = {"head"}});
  expect(lora.scale() == 1.5 && lora.layers().size() == 1);
  nn::LinearImpl* const head = lora.layers().at("head");
  expect(head == net->head.get() && !head->weight.requires_grad());
  expect_close(net(rows(0)), before);

  const Tensor down = head->named_parameters()["lora_A.weight"];
  const Tensor up = head->named_parameters()["lora_B.weight"];
  expect(down.requires_grad() && up.requires_grad());
  const at::NoGradGuard no_grad;
  up.copy_(pattern(up.sizes()));
  {
    const std::shared_ptr<void> disabled = lora.disable();
    expect_close(net(rows(0)), before);
  }
  expect_close(head->forward(rows(0)),
               at::linear(rows(0), head->weight + 1.5 * up.mm(down), head->bias));

  Net other = make_net();
  expect_throws([&] { const Lora unmatched(*other, {}); });
  expect(Lora(*other, {.targets = {"all-linear"}}).layers().size() == 3);
}

}  // namespace

void check_language_models(const fs::path& inputs) {
  check_family(inputs, "llama");
  check_family(inputs, "qwen2");
  check_lora();
}

}  // namespace compat
