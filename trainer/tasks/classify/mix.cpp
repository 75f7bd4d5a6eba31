#include "mix.h"

#include <unordered_map>

namespace lockstep::trainer::classify {
namespace {

// Mixes two samples in place. Returns the share of its own that each keeps.
double mix_pair(at::Tensor first, at::Tensor second, const MixOptions& options,
                data::Random& random) {
  const bool cuts = options.cutmix > 0 && (options.mixup == 0 || random.chance(0.5));
  const double own = random.beta(cuts ? options.cutmix : options.mixup);
  double area = 1;
  for (int dim = -2; cuts && dim < 0; ++dim) {
    const auto size = static_cast<int>(first.size(dim));
    const int half = static_cast<int>(size * std::sqrt(1 - own)) / 2;
    const int centre = random.up_to(size - 1);
    for (at::Tensor* box : {&first, &second})
      *box = box->slice(dim, std::max(centre - half, 0), centre + half);
    area *= static_cast<double>(first.size(dim)) / size;
  }
  const at::Tensor before = first.clone();
  first.lerp_(second, cuts ? 1 : 1 - own);
  second.lerp_(before, cuts ? 1 : 1 - own);
  // The edge of the image may have clipped the box.
  return cuts ? 1 - area : own;
}

class MixedPairs final : public data::Dataset {
 public:
  MixedPairs(std::shared_ptr<data::Dataset> samples, const MixOptions& options)
      : samples_(std::move(samples)), options_(options) {}

  data::Batch load(const data::Request& request) const override {
    data::Batch batch = samples_->load(request);
    batch.tensors["own"] = at::ones({batch.size()});
    batch.tensors["other_labels"] = batch["labels"].clone();
    std::unordered_map<int64_t, Row> rows;
    for (int64_t row = 0; row < batch.size(); ++row) rows[batch.indices[row]] = {&batch, row};

    const std::vector<int64_t>& all = request.step_indices;
    for (size_t place = 0; place + 1 < all.size(); place += 2) {
      if (!rows.contains(all[place]) && !rows.contains(all[place + 1])) continue;
      // The first and the last sample may have a partner in another share.
      data::Batch outside;
      const auto find = [&](int64_t index) -> Row {
        if (rows.contains(index)) return rows[index];
        outside = samples_->load({{index}, request.seed, request.epoch});
        return {&outside, 0};
      };
      const std::array pair{find(all[place]), find(all[place + 1])};
      if (!outside.unreadable.empty()) continue;
      data::Random random = request.random(size() + all[place]);
      const double own = mix_pair(pair[0]["input"], pair[1]["input"], options_, random);
      for (const int side : {0, 1}) {
        if (pair[side].batch != &batch) continue;
        pair[side]["own"].fill_(own);
        pair[side]["other_labels"].copy_(pair[1 - side]["labels"]);
      }
    }
    return batch;
  }

  int64_t size() const override { return samples_->size(); }
  std::string name_of(int64_t index) const override { return samples_->name_of(index); }
  uint64_t fingerprint() const override { return samples_->fingerprint(); }
  bool needs_decoding() const override { return samples_->needs_decoding(); }

 private:
  struct Row {
    at::Tensor operator[](const std::string& name) const { return (*batch)[name][row]; }

    const data::Batch* batch;
    int64_t row;
  };

  std::shared_ptr<data::Dataset> samples_;
  MixOptions options_;
};

}  // namespace

std::shared_ptr<data::Dataset> mixed_in_pairs(std::shared_ptr<data::Dataset> samples,
                                              const MixOptions& options) {
  return std::make_shared<MixedPairs>(std::move(samples), options);
}

}  // namespace lockstep::trainer::classify
