// The parts of a language model that do not compute by their definitions, against those in fp64.
#include <numeric>

#include <lockstep/models/language/attention.h>
#include <lockstep/models/language/log_probs.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

Tensor whole_log_probs(const Tensor& hidden, const Tensor& weight, const Tensor& labels) {
  return torch::linear(hidden, weight).log_softmax(1).gather(1, labels.unsqueeze(1)).squeeze(1);
}

TEST(LogProbs, ChunksGiveWhatTheWholeLogitsWould) {
  // The last chunk is nothing but a label.
  const Tensor labels = torch::tensor({0, 63, 64, 65, 127, 128, 191, 192, 100});
  const Tensor weights = torch::randn({9});
  for (const bool trains_head : {true, false}) {
    std::vector in{torch::randn({9, 5}).requires_grad_(),
                   torch::randn({193, 5}).requires_grad_(trains_head)};
    const Tensor found = models::label_log_probs(in[0], in[1], labels, 1);
    const Tensor expected = whole_log_probs(in[0], in[1], labels);
    EXPECT_TRUE(close(found, expected));
    in.resize(trains_head ? 2 : 1);
    EXPECT_TRUE(close(torch::cat(torch::autograd::grad({found}, in, {weights})),
                      torch::cat(torch::autograd::grad({expected}, in, {weights}))));
  }
}

// Each row is moved towards its label's weights until the label has that probability.
void expect_gradients_of_likely_tokens(c10::Device device) {
  torch::manual_seed(0);
  const Tensor weight = (torch::randn({3000, 256}) / 16).to(at::kBFloat16);
  const Tensor exact_weight = weight.to(at::kDouble);
  const Tensor labels = torch::randint(3000, {24}, at::kLong);
  const Tensor noise = 3 * torch::randn({24, 256}, at::kDouble);
  for (const double p : {0.9, 0.99, 0.999}) {
    Tensor reach = torch::full({24, 1}, 32.0, at::kDouble);
    const auto rows = [&] { return noise + (reach * exact_weight.index_select(0, labels)); };
    for (int halving = 0; halving < 12; ++halving) {
      const Tensor excess = whole_log_probs(rows(), exact_weight, labels).exp() - p;
      reach -= excess.sign().unsqueeze(1) * 16 / (1 << halving);
    }
    const Tensor exact = rows().to(at::kBFloat16).to(at::kDouble).requires_grad_();
    const Tensor expected = whole_log_probs(exact, exact_weight, labels);
    ASSERT_TRUE(close(1 - expected.exp(), torch::full({24}, 1 - p), 0.1));
    expected.sum().backward();

    for (const bool trains_head : {false, true}) {
      const Tensor hidden = exact.detach().to(device, at::kBFloat16).requires_grad_();
      models::label_log_probs(hidden, weight.to(device).detach().requires_grad_(trains_head),
                              labels.to(device), 24 * 1024)
          .sum()
          .backward();
      const Tensor errors =
          (hidden.grad().cpu() - exact.grad()).norm(2, 1) / exact.grad().norm(2, 1);
      EXPECT_LT(errors.max().item<double>(), 0.01) << "p = " << p << ", " << trains_head;
    }
  }
}

TEST(LogProbs, ALikelyTokenKeepsItsGradientInBf16) { expect_gradients_of_likely_tokens(at::kCPU); }
TEST(GpuLogProbs, ALikelyTokenKeepsItsGradientInBf16) {
  expect_gradients_of_likely_tokens({at::kCUDA, 0});
}

// All tokens at once, with a mask that keeps the sequences apart.
Tensor masked_attention(const std::vector<Tensor>& in, const std::vector<int64_t>& lengths,
                        bool causal, int64_t window) {
  const Tensor sequences = torch::repeat_interleave(torch::tensor(lengths));
  const Tensor places = torch::arange(sequences.size(0));
  const Tensor back = places.unsqueeze(1) - places;
  Tensor seen = sequences.unsqueeze(1) == sequences;
  if (causal) seen &= back >= 0;
  if (window > 0) seen &= back < window;
  const auto heads = [&](const Tensor& x) {
    return x.repeat_interleave(in[0].size(1) / x.size(1), 1).transpose(0, 1);
  };
  const Tensor scores = heads(in[0]).matmul(heads(in[1]).mT()) / std::sqrt(in[0].size(2));
  return scores.masked_fill(~seen, -INFINITY).softmax(2).matmul(heads(in[2])).transpose(0, 1);
}

void expect_ragged_attention(c10::Device device, at::ScalarType dtype) {
  torch::manual_seed(0);
  for (const std::vector<int64_t>& lengths :
       {std::vector<int64_t>{7, 0, 150, 1, 9, 8}, {1, 1, 1}, {12, 12}}) {
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    for (const auto& [causal, window, key_heads, channels] :
         {std::tuple(true, 0, 2, 16), {true, 5, 1, 64}, {false, 0, 4, 8}, {true, 1, 1, 12}}) {
      std::vector<Tensor> in;
      std::vector<Tensor> exact;
      for (const int64_t heads : {4, key_heads, key_heads}) {
        in.push_back(torch::randn({tokens, heads, channels}).to(device, dtype).requires_grad_());
        exact.push_back(in.back().detach().to(at::kCPU, at::kDouble).requires_grad_());
      }
      const Tensor found =
          models::detail::RaggedAttention(lengths, causal, device)(in[0], in[1], in[2], window);
      const Tensor expected = masked_attention(exact, lengths, causal, window);
      const Tensor of_output = torch::randn(found.sizes()).to(dtype);
      found.backward(of_output.to(device));
      expected.backward(of_output.to(at::kDouble));
      const double tolerance = dtype == at::kFloat ? 1e-5 : 2e-2;
      EXPECT_TRUE(close(found, expected, tolerance)) << tokens << " tokens, window " << window;
      // Where a token sees only itself, the gradients of q and k are zero.
      for (size_t index = 0; index < in.size(); ++index)
        EXPECT_TRUE(close(in[index].grad(), exact[index].grad(), tolerance, tolerance)) << index;
    }
  }
}

TEST(Attention, RaggedSequencesAndWindows) { expect_ragged_attention(at::kCPU, at::kFloat); }
TEST(GpuAttention, RaggedSequencesAndWindows) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf})
    expect_ragged_attention({at::kCUDA, 0}, dtype);
}

}  // namespace
}  // namespace lockstep::test
