#include "attention.h"

#include <numeric>

namespace lockstep::models::detail {
namespace {

// On an H100 LibTorch prefers cuDNN's attention, which builds a plan for each new length. That can
// take a second, and nearly every batch has a new length. Flash attention needs none.
at::Tensor fused_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const at::Tensor& mask, bool causal) {
  at::Context& context = at::globalContext();
  std::shared_ptr<void> restore;
  if (q.is_cuda() && context.userEnabledCuDNNSDP() && context.userEnabledFlashSDP()) {
    context.setSDPUseCuDNN(false);
    restore = {nullptr, [&](void*) { context.setSDPUseCuDNN(true); }};
  }
  return at::scaled_dot_product_attention(
      q, k, v, mask.defined() ? std::optional(mask) : std::nullopt, 0, causal && !mask.defined());
}

// On [sets, T, heads, head_dim].
at::Tensor attend_in_batch(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           bool causal, int64_t window) {
  const int64_t length = q.size(1);
  at::Tensor mask;
  if (window > 0 && length > window)
    mask = q.new_ones({length, length}, at::kBool).tril_().triu_(1 - window);
  // Not every fused kernel takes grouped heads, and the fallback would hold all T × T scores.
  const auto repeat = [group = q.size(2) / k.size(2)](const at::Tensor& x) {
    return x.unsqueeze(3).expand({-1, -1, -1, group, -1}).flatten(2, 3).transpose(1, 2);
  };
  return fused_attention(q.transpose(1, 2), repeat(k), repeat(v), mask, causal).transpose(1, 2);
}

}  // namespace

at::Tensor upload(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.is_cpu() || !device.is_cuda() || tensor.numel() == 0) return tensor.to(device);
  return tensor.contiguous().pin_memory().to(device, /*non_blocking=*/true);
}

SetAttention::SetAttention(std::vector<std::vector<int64_t>> sets, bool causal, c10::Device device)
    : causal_(causal) {
  std::ranges::stable_sort(sets, std::greater(), &std::vector<int64_t>::size);
  std::vector<int64_t> tokens;
  std::vector<int64_t> places;
  for (const std::vector<int64_t>& set : sets) places.resize(places.size() + set.size());
  for (const std::vector<int64_t>& set : sets) {
    if (set.empty()) break;
    // No causal token sees the padding behind it, so a set may join a batch of somewhat longer
    // ones.
    const int64_t length = std::ssize(set);
    if (batches_.empty() || (causal ? 3 * length / 2 : length) < batches_.back().length)
      batches_.push_back({0, length});
    ++batches_.back().sets;
    for (const int64_t token : set) {
      places[token] = std::ssize(tokens);
      tokens.push_back(token);
    }
    tokens.resize(tokens.size() + batches_.back().length - length, set[0]);
  }
  if (tokens.size() == places.size() && std::ranges::is_sorted(tokens)) return;
  tokens_ = upload(at::tensor(tokens), device);
  places_ = upload(at::tensor(places), device);
}

SetAttention SetAttention::causal(const std::vector<int64_t>& lengths, c10::Device device) {
  std::vector<std::vector<int64_t>> sets;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    std::vector<int64_t>& set = sets.emplace_back(length);
    std::iota(set.begin(), set.end(), std::exchange(first, first + length));
  }
  return {std::move(sets), /*causal=*/true, device};
}

at::Tensor SetAttention::operator()(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                    int64_t window) const {
  // A rank without tokens has to reach the same parameters, and the fused kernels refuse it.
  if (batches_.empty()) return q + (k + v).sum(1, /*keepdim=*/true);
  std::vector<int64_t> sizes;
  for (const auto& [sets, length] : batches_) sizes.push_back(sets * length);
  const auto in_batches = [&](const at::Tensor& x) {
    const at::Tensor ordered = tokens_.defined() ? x.index_select(0, tokens_) : x;
    std::vector<at::Tensor> parts =
        sizes.size() == 1 ? std::vector{ordered} : ordered.split_with_sizes(sizes);
    for (size_t index = 0; index < parts.size(); ++index)
      parts[index] = parts[index].unflatten(0, {batches_[index].sets, batches_[index].length});
    return parts;
  };
  const std::array parts{in_batches(q), in_batches(k), in_batches(v)};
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
