#include <numeric>
#include <random>

#include <lockstep/models/causal_lm.h>
#include <lockstep/models/language/attention.h>
#include <lockstep/models/language/sampling.h>

namespace lockstep::models {
namespace detail {

/// The rows that are being generated, with their caches.
class Decoding {
 public:
  Decoding(CausalLmImpl& model, const GenerationOptions& options)
      : model_(model), options_(options), caches_(model.layers_.size()) {}

  /// Runs each prompt once, and gives each draw a row.
  void prefill(const Sequences& prompts, const std::vector<Draw>& draws) {
    const auto [x, positions] = model_.embed(prompts);
    std::vector<int64_t> ends(prompts.lengths.size());
    std::inclusive_scan(prompts.lengths.begin(), prompts.lengths.end(), ends.begin());
    int64_t longest = 1;
    for (const Draw& draw : draws) longest = std::max(longest, prompts.lengths.at(draw.prompt));

    // Rows are padded on the left. The padding repeats a prompt's first token, and is masked.
    std::vector<int64_t> places;
    std::vector<int64_t> padding;
    for (const Draw& draw : draws) {
      const int64_t end = ends[draw.prompt];
      const int64_t begin = end - prompts.lengths[draw.prompt];
      rows_.push_back({completions.size(), positions.slice(0, begin, end).max().item<int64_t>() + 1,
                       std::mt19937_64(draw.seed)});
      completions.emplace_back();
      for (int64_t place = end - longest; place < end; ++place)
        places.push_back(std::max(place, begin));
      padding.push_back(longest - (end - begin));
    }
    const at::Tensor on_host = at::tensor(places, at::kLong).view({std::ssize(draws), longest});
    const at::Tensor prompt_tokens = upload(on_host, device());
    if (std::reduce(padding.begin(), padding.end()) > 0)
      mask_ = upload(
          at::arange(longest + options_.max_new_tokens) >= at::tensor(padding).view({-1, 1, 1, 1}),
          device());
    if (options_.repetition_penalty != 1) {
      seen_ = at::zeros({std::ssize(draws), model_.options().vocabulary},
                        prompt_tokens.options().dtype(at::kBool));
      seen_.scatter_(1, upload(prompts.tokens.take(on_host), device()), true);
    }

    const auto causal = model_.causal_attention(prompts.lengths);
    hidden_ = model_
                  .decode(x, positions,
                          [&](size_t layer, const auto& q, const auto& k, const auto& v) {
                            caches_[layer].start(k, v, prompt_tokens, options_.max_new_tokens);
                            return causal(layer, q, k, v);
                          })
                  .index_select(0, prompt_tokens.select(1, longest - 1));
  }

  /// Adds a token to each row that has not ended. Returns whether any goes on.
  bool choose_tokens() {
    const at::Tensor logits = model_.logits(hidden_).to(at::kFloat);
    if (rows_.empty()) return false;
    std::vector<double> uniform;
    for (Row& row : rows_) uniform.push_back(static_cast<double>(row.random() >> 11) * 0x1p-53);
    tokens_ =
        sample(adjusted(logits), upload(at::tensor(uniform, at::kDouble), device()), options_);
    if (seen_.defined()) seen_.scatter_(1, tokens_.unsqueeze(1), true);
    ++steps_;

    const at::Tensor on_host = tokens_.cpu();
    std::vector<int64_t> going_on;
    for (int64_t index = 0; index < std::ssize(rows_); ++index) {
      Row& row = rows_[index];
      if (row.has_ended) continue;
      const int64_t token = completions[row.draw].emplace_back(on_host.data_ptr<int64_t>()[index]);
      row.has_ended =
          steps_ == options_.max_new_tokens || std::ranges::count(options_.end_tokens, token) > 0;
      if (!row.has_ended) going_on.push_back(index);
    }
    // Dropping rows copies the caches, so it waits until a quarter have ended.
    if (4 * going_on.size() <= 3 * rows_.size()) keep_rows(going_on);
    return !going_on.empty();
  }

  /// Runs the model on those tokens.
  void advance() {
    std::vector<int64_t> positions;
    for (Row& row : rows_) positions.push_back(row.position++);
    if (rows_.empty()) tokens_ = at::empty({0}, at::dtype(at::kLong).device(device()));
    hidden_ = model_.decode(model_.embed(tokens_), at::tensor(positions, at::kLong).unsqueeze(1),
                            [&](size_t layer, const auto& q, const auto& k, const auto& v) {
                              return caches_[layer].attend(q, k, v, mask_,
                                                           model_.options().sliding_windows[layer]);
                            });
  }

  std::vector<std::vector<int64_t>> completions;

 private:
  struct Row {
    size_t draw;
    /// That of its next token.
    int64_t position;
    std::mt19937_64 random;
    bool has_ended = false;
  };

  c10::Device device() const { return model_.device(); }

  at::Tensor adjusted(at::Tensor logits) const {
    if (seen_.defined()) {
      const double penalty = options_.repetition_penalty;
      logits = at::where(seen_, at::where(logits < 0, logits * penalty, logits / penalty), logits);
    }
    // An image token without an image could not be scored afterwards.
    std::vector<int64_t> banned;
    if (steps_ < options_.min_new_tokens) banned = options_.end_tokens;
    if (model_.options().vision) banned.push_back(model_.options().vision->image_token);
    for (const int64_t token : banned) {
      if (token >= 0 && token < logits.size(1)) logits.select(1, token).fill_(-INFINITY);
    }
    return logits;
  }

  void keep_rows(const std::vector<int64_t>& indices) {
    const std::vector<Row> all = std::exchange(rows_, {});
    for (const int64_t index : indices) rows_.push_back(all[index]);
    const at::Tensor kept = upload(at::tensor(indices, at::kLong), device());
    for (KeyValueCache& cache : caches_) cache.keep_rows(kept);
    for (at::Tensor* tensor : {&tokens_, &mask_, &seen_}) {
      if (tensor->defined()) *tensor = tensor->index_select(0, kept);
    }
  }

  CausalLmImpl& model_;
  const GenerationOptions& options_;
  std::vector<KeyValueCache> caches_;
  std::vector<Row> rows_;
  int64_t steps_ = 0;
  /// These have a row for each of those: its last state and token, its padding, and the tokens that
  /// it has had.
  at::Tensor hidden_;
  at::Tensor tokens_;
  at::Tensor mask_;
  at::Tensor seen_;
};

}  // namespace detail

std::vector<std::vector<int64_t>> CausalLmImpl::generate(const Sequences& prompts,
                                                         const std::vector<Draw>& draws,
                                                         const GenerationOptions& options) {
  if (options.max_new_tokens < 1 || !(options.temperature >= 0 && options.top_p > 0 &&
                                      options.min_p <= 1 && options.repetition_penalty > 0)) {
    throw std::invalid_argument(
        "generate needs max_new_tokens, top_p and repetition_penalty above 0, a min_p of at most "
        "1, and no negative temperature.");
  }
  const at::NoGradGuard no_grad;
  detail::Decoding decoding(*this, options);
  decoding.prefill(prompts, draws);
  while (true) {
    const bool goes_on = decoding.choose_tokens();
    if (!(options.on_any_rank ? options.on_any_rank(goes_on) : goes_on))
      return decoding.completions;
    decoding.advance();
  }
}

}  // namespace lockstep::models
