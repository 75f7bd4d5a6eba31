// The three fused kernels behind scaled_dot_product_attention, and flash attention for ragged
// sequences. LibTorch chooses among them as it would on an H100, and each takes the memory that it
// would there.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <lockstep/simulator/operators/stand_ins.h>

namespace lockstep::simulator {
namespace {

using at::Tensor;
using Scale = std::optional<double>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;
// The output, the log-sum-exp, four results for ragged batches, two for dropout, and a debug mask.
using NineResults =
    std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t, Tensor, Tensor, Tensor>;

struct AttentionSettings {
  Tensor bias;
  double dropout;
  bool causal;
  Scale scale;
  PhiloxState random;
  /// Flash attention lines the last query up with the last key, and the others the first ones.
  bool causal_from_the_end = false;
};

// Attention by its definition, on [batch, heads, T, channels].
class Attention {
 public:
  Attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSettings& settings)
      : group_(q.size(1) / k.size(1)),
        scale_(settings.scale.value_or(1 / std::sqrt(q.size(3)))),
        q_(q),
        k_(k.repeat_interleave(group_, 1)),
        v_(v.repeat_interleave(group_, 1)),
        scores_(at::matmul(q_, k_.mT()) * scale_) {
    if (settings.bias.defined()) scores_ += settings.bias;
    if (settings.causal) {
      const int64_t shift = settings.causal_from_the_end ? k.size(2) - q.size(2) : 0;
      scores_.masked_fill_(at::ones({q.size(2), k.size(2)}, at::kBool).triu(shift + 1), -INFINITY);
    }
    weights_ = at::_safe_softmax(scores_, 3);
    kept_ = at::ones({}, q.options());
    if (settings.dropout == 0) return;
    const double keep = 1 - settings.dropout;
    kept_ = weights_.new_empty(weights_.sizes()).bernoulli_(keep, settings.random.cpu_generator());
    if (keep > 0) kept_ /= keep;
  }

  Tensor output() const { return at::matmul(weights_ * kept_, v_); }
  Tensor log_sum_exp() const { return scores_.logsumexp(3); }

  Tensor of_scores(const Tensor& of_output) const {
    return at::_softmax_backward_data(at::matmul(of_output, v_.mT()) * kept_, weights_, 3,
                                      weights_.scalar_type());
  }

  Gradients gradients(const Tensor& of_output) const {
    const auto per_group = [&](const Tensor& x) { return x.unflatten(1, {-1, group_}).sum(2); };
    const Tensor scaled = of_scores(of_output) * scale_;
    return {at::matmul(scaled, k_), per_group(at::matmul(scaled.mT(), q_)),
            per_group(at::matmul((weights_ * kept_).mT(), of_output))};
  }

 private:
  int64_t group_;
  double scale_;
  Tensor q_, k_, v_, scores_, weights_, kept_;
};

// Each forward hands its backward the generator's state, in one tensor or in two.
Tensor saved_philox_state() {
  return at::tensor(
      {static_cast<int64_t>(philox_state().seed), static_cast<int64_t>(philox_state().offset)});
}

PhiloxState restored(double dropout, const Tensor& seed, const Tensor& offset) {
  if (dropout == 0) return {};
  const auto read = [](const Tensor& x) { return x.to(at::kLong).item<int64_t>(); };
  return {static_cast<uint64_t>(read(seed)), static_cast<uint64_t>(read(offset))};
}

NineResults flash(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal,
                  bool debug_mask, Scale scale) {
  TORCH_CHECK(!debug_mask, "the simulator has no debug mask.");
  const Attention attention(q, k, v, {{}, dropout, causal, scale, philox_state(), true});
  return {attention.output(), attention.log_sum_exp(), {}, {}, 0, 0, saved_philox_state(), {}, {}};
}

Gradients flash_backward(const Tensor& of_output, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t,
                         int64_t, double dropout, bool causal, const Tensor& state, const Tensor&,
                         Scale scale) {
  const PhiloxState random = restored(dropout, state[0], state[1]);
  return Attention(q, k, v, {{}, dropout, causal, scale, random, true}).gradients(of_output);
}

using Window = std::optional<int64_t>;

// Sequences that lie end to end as [tokens, heads, channels], with each one's start in a list.
class Ragged {
 public:
  Ragged(const Tensor& starts, int64_t longest) : starts_(starts.to(at::kLong)) {
    TORCH_CHECK(starts_.diff().max().item<int64_t>() <= longest,
                "a sequence is longer than the longest that flash attention was told of.");
  }

  /// Each as [1, heads, T, channels].
  std::vector<Tensor> split(const Tensor& x) const {
    TORCH_CHECK(starts_[0].item<int64_t>() == 0 && starts_[-1].item<int64_t>() == x.size(0),
                "the sequences leave some tokens out.");
    return x.transpose(0, 1).unsqueeze(0).tensor_split(starts_.slice(0, 1, -1), 2);
  }
  static Tensor join(const std::vector<Tensor>& parts) {
    return at::cat(parts, 2).squeeze(0).transpose(0, 1);
  }

 private:
  Tensor starts_;
};

// A query sees the keys from `left` before its own place to `right` after it.
Attention in_window(const Tensor& q, const Tensor& k, const Tensor& v, bool causal, Scale scale,
                    Window left, Window right) {
  const int64_t shift = k.size(2) - q.size(2);
  Tensor seen = at::ones({q.size(2), k.size(2)}, q.options());
  if (left >= 0) seen = seen.triu(shift - *left);
  if (right >= 0) seen = seen.tril(shift + *right);
  return {q, k, v, {seen.log(), 0, causal, scale, {}, true}};
}

// Its list of arguments grows with LibTorch's versions, so they are taken from the stack by name.
class NamedArguments {
 public:
  NamedArguments(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack)
      : schema_(op.schema()), values_(std::exchange(stack, {})) {}

  const c10::IValue& operator[](std::string_view name) const {
    return values_.at(schema_.argumentIndexWithName(name).value());
  }

  /// One for each sequence.
  std::vector<Attention> attentions() const {
    const auto& self = *this;
    TORCH_CHECK_NOT_IMPLEMENTED(self["cum_seq_q"].isTensor() && self["dropout_p"].toDouble() == 0,
                                "the simulator takes this call only for ragged sequences, and "
                                "without dropout.");
    const Ragged keys(self["cum_seq_k"].toTensor(), self["max_k"].toInt());
    const auto q = queries().split(self["query"].toTensor());
    const auto k = keys.split(self["key"].toTensor());
    const auto v = keys.split(self["value"].toTensor());
    std::vector<Attention> all;
    for (size_t index = 0; index < q.size(); ++index) {
      all.push_back(in_window(q[index], k[index], v[index], self["is_causal"].toBool(),
                              self["scale"].toOptional<double>(),
                              self["window_size_left"].toOptional<int64_t>(),
                              self["window_size_right"].toOptional<int64_t>()));
    }
    return all;
  }
  Ragged queries() const { return {(*this)["cum_seq_q"].toTensor(), (*this)["max_q"].toInt()}; }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> values_;
};

void ragged_flash(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack) {
  std::vector<Tensor> outputs;
  std::vector<Tensor> sums;
  for (const Attention& attention : NamedArguments(op, *stack).attentions()) {
    outputs.push_back(attention.output());
    sums.push_back(attention.log_sum_exp());
  }
  *stack = {Ragged::join(outputs), at::cat(sums, 2).squeeze(0), Tensor(), Tensor(), Tensor()};
}

void ragged_flash_backward(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack) {
  const NamedArguments arguments(op, *stack);
  const std::vector<Tensor> of_outputs =
      arguments.queries().split(arguments["grad_out"].toTensor());
  std::array<std::vector<Tensor>, 3> parts;
  for (const Attention& attention : arguments.attentions()) {
    const auto [d_q, d_k, d_v] = attention.gradients(of_outputs[parts[0].size()]);
    parts[0].push_back(d_q);
    parts[1].push_back(d_k);
    parts[2].push_back(d_v);
  }
  for (const std::vector<Tensor>& each : parts) stack->emplace_back(Ragged::join(each));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient(const Tensor& q, const Tensor& k,
                                                     const Tensor& v, const OptionalTensor& bias,
                                                     bool, double dropout, bool causal,
                                                     Scale scale) {
  const Attention attention(q, k, v,
                            {bias.value_or(Tensor()), dropout, causal, scale, philox_state()});
  const Tensor state = saved_philox_state();
  // Its log-sum-exp is padded to a multiple of 32 queries.
  return {attention.output(),
          at::constant_pad_nd(attention.log_sum_exp(), {0, -q.size(2) & 31}, INFINITY), state[0],
          state[1]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& of_output, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
    const Tensor&, const Tensor&, const Tensor& seed, const Tensor& offset, double dropout,
    std::array<bool, 4>, bool causal, Scale scale) {
  const Attention attention(q, k, v,
                            {bias, dropout, causal, scale, restored(dropout, seed, offset)});
  return std::tuple_cat(attention.gradients(of_output), std::tuple(attention.of_scores(of_output)));
}

NineResults allocate_cudnn(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor&,
                           bool for_backward, double dropout, bool, bool, Scale) {
  if (dropout > 0) {
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(q.device().index());
    const std::scoped_lock lock(generator.mutex());
    generator.set_offset(generator.get_offset() + 4);
  }
  const auto [batch, heads, queries] = std::tuple(q.size(0), q.size(1), q.size(2));
  const Tensor output =
      q.size(3) == v.size(3) ? at::empty_like(q) : q.new_empty({batch, heads, queries, v.size(3)});
  const Tensor log_sum_exp =
      for_backward ? q.new_empty({batch, heads, queries, 1}, at::kFloat) : Tensor();
  const auto number = [&] { return q.new_empty({}, at::kLong); };
  return {output, log_sum_exp, {}, {}, queries, k.size(2), number(), number(), {}};
}

NineResults cudnn(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& bias,
                  bool, double dropout, bool causal, bool, Scale scale) {
  const Attention attention(q, k, v,
                            {bias.value_or(Tensor()), dropout, causal, scale, philox_state()});
  const Tensor state = saved_philox_state();
  return {attention.output(), attention.log_sum_exp(), {}, {}, 0, 0, state[0], state[1], {}};
}

Gradients allocate_cudnn_attention_backward(const Tensor&, const Tensor& q, const Tensor& k,
                                            const Tensor& v, const Tensor&, const Tensor&,
                                            const Tensor&, const Tensor&, const Tensor&,
                                            const Tensor&, const Tensor&, int64_t, int64_t, double,
                                            bool, Scale) {
  return {at::empty_like(q), at::empty_like(k), at::empty_like(v)};
}

Gradients cudnn_attention_backward(const Tensor& of_output, const Tensor& q, const Tensor& k,
                                   const Tensor& v, const Tensor&, const Tensor&,
                                   const Tensor& seed, const Tensor& offset, const Tensor& bias,
                                   const Tensor&, const Tensor&, int64_t, int64_t, double dropout,
                                   bool causal, Scale scale) {
  return Attention(q, k, v, {bias, dropout, causal, scale, restored(dropout, seed, offset)})
      .gradients(of_output);
}

}  // namespace

void add_attention(StandIns& all) {
  const auto entry = [&](const std::string& name) -> StandIn& {
    return all["aten::_scaled_dot_product_" + name];
  };
  entry("flash_attention") = {.compute = boxed(flash)};
  entry("flash_attention_backward") = {.compute = boxed(flash_backward)};
  using c10::KernelFunction;
  all["aten::_flash_attention_forward"] = {
      .compute = KernelFunction::makeFromBoxedFunction<ragged_flash>()};
  all["aten::_flash_attention_backward"] = {
      .compute = KernelFunction::makeFromBoxedFunction<ragged_flash_backward>()};
  entry("efficient_attention") = {.compute = boxed(efficient)};
  entry("efficient_attention_backward") = {.compute = boxed(efficient_backward)};
  entry("cudnn_attention") = {boxed(allocate_cudnn), boxed(cudnn)};
  entry("cudnn_attention_backward") = {boxed(allocate_cudnn_attention_backward),
                                       boxed(cudnn_attention_backward)};
}

}  // namespace lockstep::simulator
