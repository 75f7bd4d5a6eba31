#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace lockstep::data {

/// One seed from several numbers, by SplitMix64's mixing function.
inline uint64_t mix_seeds(std::initializer_list<uint64_t> numbers) {
  uint64_t seed = 0;
  for (const uint64_t number : numbers) {
    seed += number + 0x9e3779b97f4a7c15U;
    seed = (seed ^ (seed >> 30)) * 0xbf58476d1ce4e5b9U;
    seed = (seed ^ (seed >> 27)) * 0x94d049bb133111ebU;
    seed ^= seed >> 31;
  }
  return seed;
}

/// Draws that depend on the seed alone, and not on which thread makes them.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  double uniform(double low, double high) {
    return std::uniform_real_distribution(low, high)(engine_);
  }
  /// From 0 to `last`, both included.
  int up_to(int last) { return std::uniform_int_distribution(0, last)(engine_); }
  bool chance(double probability) { return uniform(0, 1) < probability; }
  float normal() { return normal_(engine_); }
  double beta(double alpha) {
    std::gamma_distribution gamma(alpha);
    const double first = gamma(engine_);
    const double sum = first + gamma(engine_);
    return sum > 0 ? first / sum : 1;
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<float> normal_;
};

}  // namespace lockstep::data
