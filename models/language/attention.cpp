#include "attention.h"

#include <numeric>

#include <ATen/SDPBackend.h>

namespace lockstep::models::detail {
namespace {

// On an H100 LibTorch prefers cuDNN's attention, which builds a plan for each new length. That can
// take a second, and nearly every batch has a new length. Flash attention needs none.
std::shared_ptr<void> without_cudnn(const at::Tensor& q) {
  at::Context& context = at::globalContext();
  if (!q.is_cuda() || !context.userEnabledCuDNNSDP() || !context.userEnabledFlashSDP()) return {};
  context.setSDPUseCuDNN(false);
  return {nullptr, [&context](void*) { context.setSDPUseCuDNN(true); }};
}

at::Tensor fused_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const at::Tensor& mask, bool causal) {
  const auto restore = without_cudnn(q);
  return at::scaled_dot_product_attention(
      q, k, v, mask.defined() ? std::optional(mask) : std::nullopt, 0, causal && !mask.defined());
}

// LibTorch knows which GPUs, dtypes and sizes of a head it has flash attention for. It would pad a
// head to a multiple of 8 itself, which the call for ragged sequences does not.
bool has_flash_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  if (!q.is_cuda() || q.size(2) % 8 != 0) return false;
  const auto restore = without_cudnn(q);
  const auto as_one = [](const at::Tensor& x) { return x.transpose(0, 1).unsqueeze(0); };
  return at::_fused_sdp_choice(as_one(q), as_one(k), as_one(v), {}, 0, false, {},
                               /*enable_gqa=*/true) ==
         static_cast<int64_t>(at::SDPBackend::flash_attention);
}

// On [sequences, T, heads, head_dim].
at::Tensor attend_in_batch(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           bool causal, int64_t window) {
  const int64_t length = q.size(1);
  at::Tensor mask;
  if (window > 0 && length > window)
    mask = q.new_ones({length, length}, at::kBool).tril_().triu_(1 - window);
  // Not every fused kernel takes grouped heads, and the fallback would hold all T × T scores.
  const auto repeat = [group = q.size(2) / k.size(2)](const at::Tensor& x) {
    const at::Tensor heads = x.unsqueeze(3).expand({-1, -1, -1, group, -1}).flatten(2, 3);
    // A single head would be repeated by a stride of 0, which a GPU's kernels have got wrong.
    return (x.is_cuda() ? heads.contiguous() : heads).transpose(1, 2);
  };
  return fused_attention(q.transpose(1, 2), repeat(k), repeat(v), mask, causal).transpose(1, 2);
}

}  // namespace

at::Tensor upload(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.is_cpu() || !device.is_cuda() || tensor.numel() == 0) return tensor.to(device);
  return tensor.contiguous().pin_memory().to(device, /*non_blocking=*/true);
}

RaggedAttention::RaggedAttention(const std::vector<int64_t>& lengths, bool causal,
                                 c10::Device device)
    : causal_(causal) {
  std::vector<int64_t> starts{0};
  for (const int64_t length : lengths) {
    if (length > 0) starts.push_back(starts.back() + length);
  }
  if (device.is_cuda()) starts_ = upload(at::tensor(starts, at::kInt), device);

  const auto length_of = [&](size_t sequence) { return starts[sequence + 1] - starts[sequence]; };
  std::vector<size_t> longest_first(starts.size() - 1);
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater(), length_of);
  std::vector<int64_t> tokens;
  std::vector<int64_t> places(starts.back());
  for (const size_t sequence : longest_first) {
    // No causal token sees the padding behind it, so a sequence may join a batch of somewhat longer
    // ones.
    const int64_t length = length_of(sequence);
    if (batches_.empty() || (causal ? 3 * length / 2 : length) < batches_.back().length)
      batches_.push_back({0, length});
    ++batches_.back().sequences;
    for (int64_t token = starts[sequence]; token < starts[sequence + 1]; ++token) {
      places[token] = std::ssize(tokens);
      tokens.push_back(token);
    }
    tokens.resize(tokens.size() + batches_.back().length - length, starts[sequence]);
  }
  if (tokens.size() == places.size() && std::ranges::is_sorted(tokens)) return;
  tokens_ = upload(at::tensor(tokens), device);
  places_ = upload(at::tensor(places), device);
}

at::Tensor RaggedAttention::operator()(const at::Tensor& q, const at::Tensor& k,
                                       const at::Tensor& v, int64_t window) const {
  // A rank without tokens has to reach the same parameters, and the fused kernels refuse it.
  if (batches_.empty()) return q + (k + v).sum(1, /*keepdim=*/true);
  if (!has_flash_attention(q, k, v)) return in_batches(q, k, v, window);
  // A longest sequence of 1 would take the path for decoding, which lays out its log-sum-exp in
  // another way than backward reads it.
  const int64_t longest = std::max<int64_t>(batches_[0].length, 2);
  const auto if_windowed = [&](int64_t tokens) {
    return window > 0 ? std::optional(tokens) : std::nullopt;
  };
  return std::get<0>(at::_flash_attention_forward(q, k, v, starts_, starts_, longest, longest, 0,
                                                  causal_, false, {}, if_windowed(window - 1),
                                                  if_windowed(0)));
}

at::Tensor RaggedAttention::in_batches(const at::Tensor& q, const at::Tensor& k,
                                       const at::Tensor& v, int64_t window) const {
  std::vector<int64_t> sizes;
  for (const auto& [sequences, length] : batches_) sizes.push_back(sequences * length);
  const auto gathered = [&](const at::Tensor& x) {
    const at::Tensor ordered = tokens_.defined() ? x.index_select(0, tokens_) : x;
    std::vector<at::Tensor> parts =
        sizes.size() == 1 ? std::vector{ordered} : ordered.split_with_sizes(sizes);
    for (size_t index = 0; index < parts.size(); ++index)
      parts[index] = parts[index].unflatten(0, {batches_[index].sequences, batches_[index].length});
    return parts;
  };
  const std::array parts{gathered(q), gathered(k), gathered(v)};
  std::vector<at::Tensor> results;
  for (size_t index = 0; index < batches_.size(); ++index)
    results.push_back(
        attend_in_batch(parts[0][index], parts[1][index], parts[2][index], causal_, window)
            .flatten(0, 1));
  const at::Tensor all = results.size() == 1 ? results[0] : at::cat(results);
  return places_.defined() ? all.index_select(0, places_) : all;
}

void KeyValueCache::start(const at::Tensor& k, const at::Tensor& v, const at::Tensor& prompt_tokens,
                          int64_t new_tokens) {
  length_ = prompt_tokens.size(1);
  const auto room_for = [&](const at::Tensor& x) {
    const at::Tensor room =
        x.new_empty({prompt_tokens.size(0), x.size(1), length_ + new_tokens, x.size(2)});
    room.narrow(2, 0, length_)
        .copy_(x.index_select(0, prompt_tokens.flatten())
                   .unflatten(0, prompt_tokens.sizes())
                   .transpose(1, 2));
    return room;
  };
  keys_ = room_for(k);
  values_ = room_for(v);
}

at::Tensor KeyValueCache::attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const at::Tensor& mask, int64_t window) {
  if (q.size(0) == 0) return q;
  keys_.select(2, length_).copy_(k);
  values_.select(2, length_).copy_(v);
  ++length_;
  const int64_t first = window > 0 ? std::max<int64_t>(length_ - window, 0) : 0;
  // The heads that share a key stand in for a sequence of queries, so no key is repeated.
  return fused_attention(q.unflatten(1, {k.size(1), -1}), keys_.slice(2, first, length_),
                         values_.slice(2, first, length_),
                         mask.defined() ? mask.slice(3, first, length_) : mask, false)
      .flatten(1, 2);
}

void KeyValueCache::keep_rows(const at::Tensor& rows) {
  keys_ = keys_.index_select(0, rows);
  values_ = values_.index_select(0, rows);
}

}  // namespace lockstep::models::detail
