#include "sampler.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

namespace lockstep {

Share share_of(int64_t samples, int64_t part, int64_t parts) {
  if (samples < 0 || part < 0 || part >= parts) {
    throw std::invalid_argument(
        "share_of takes a count of samples, and a part from 0 to parts - 1.");
  }
  const int64_t larger = samples % parts;
  return {(part * (samples / parts)) + std::min(part, larger),
          (samples / parts) + (part < larger ? 1 : 0)};
}

Sampler::Sampler(int64_t samples, const SamplerOptions& options)
    : options_(options), samples_(samples) {
  if (samples < 0 || options.batch_size < 1) {
    throw std::invalid_argument("a sampler needs a batch size of at least 1.");
  }
}

int64_t Sampler::batches_per_epoch() const {
  return (samples_ + (options_.drop_last ? 0 : options_.batch_size - 1)) / options_.batch_size;
}

std::span<const int64_t> Sampler::batch(int64_t epoch, int64_t index) {
  if (epoch < 0 || index < 0 || index >= batches_per_epoch()) {
    throw std::invalid_argument("the sampler has no such batch. See batches_per_epoch().");
  }
  if (epoch != epoch_) {
    epoch_ = epoch;
    order_.resize(samples_);
    std::iota(order_.begin(), order_.end(), 0);
    // std::shuffle differs between standard libraries, and a checkpoint may outlive one.
    std::seed_seq seeds{options_.seed, options_.seed >> 32, static_cast<uint64_t>(epoch)};
    std::mt19937_64 random(seeds);
    for (size_t left = order_.size(); options_.shuffle && left > 1; --left) {
      std::swap(order_[left - 1], order_[random() % left]);
    }
  }
  const auto rest = std::span(order_).subspan(index * options_.batch_size);
  return rest.first(std::min<size_t>(rest.size(), options_.batch_size));
}

}  // namespace lockstep
