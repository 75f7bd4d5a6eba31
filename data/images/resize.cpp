#include <algorithm>
#include <cmath>
#include <cstring>

#include <lockstep/data/images/image.h>

namespace lockstep::data {
namespace {

// One pixel and a spare lane, which every compiler that builds LibTorch keeps in a register.
using Pixel = float __attribute__((vector_size(16)));

double bicubic(double x) {
  x = std::abs(x);
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? ((((-0.5 * x) + 2.5) * x - 4) * x) + 2 : 0;
}

// For each output position, the run of inputs that it reads and their weights.
struct Filter {
  Filter(int inputs, int outputs, int first_output, int count) {
    const double scale = static_cast<double>(inputs) / outputs;
    // When shrinking, the kernel widens with the scale. That is the antialiasing.
    const double stretch = std::max(scale, 1.0);
    for (int output = first_output; output < first_output + count; ++output) {
      const double centre = (output + 0.5) * scale;
      const int begin = std::max(static_cast<int>(std::lround(centre - (2 * stretch))), 0);
      const int end = std::min(static_cast<int>(std::lround(centre + (2 * stretch))), inputs);
      runs.push_back({begin, end - begin, weights.size()});
      float sum = 0;
      for (int input = begin; input < end; ++input) {
        sum += weights.emplace_back(bicubic((input + 0.5 - centre) / stretch));
      }
      for (size_t at = runs.back().weights; at < weights.size(); ++at) weights[at] /= sum;
    }
  }

  struct Run {
    int begin;
    int length;
    size_t weights;
  };
  std::vector<Run> runs;
  std::vector<float> weights;
};

// Whole rows are contiguous, so this pass vectorises. It goes first, and leaves fewer rows.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
__attribute__((target_clones("avx2", "default")))
#endif
void add_row(float* __restrict sums, const uint8_t* __restrict row, size_t count, float weight) {
  for (size_t at = 0; at < count; ++at) sums[at] += weight * static_cast<float>(row[at]);
}

void round_row(uint8_t* __restrict row, const float* __restrict values, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    row[at] = static_cast<uint8_t>(std::clamp(values[at] + 0.5F, 0.0F, 255.0F));
  }
}

}  // namespace

Image resize(const Image& image, Box source, int width, int height, Box window) {
  const Filter across(source.width, width, window.x, window.width);
  const Filter down(source.height, height, window.y, window.height);
  const int left = across.runs.front().begin;
  const size_t values = size_t{3} * (across.runs.back().begin + across.runs.back().length - left);

  Image result(window.width, window.height);
  std::vector<float> tall(values + 1);
  std::vector<float> wide((size_t{3} * window.width) + 1);
  for (int y = 0; y < window.height; ++y) {
    const Filter::Run rows = down.runs[y];
    std::ranges::fill(tall, 0);
    for (int tap = 0; tap < rows.length; ++tap) {
      add_row(tall.data(), image.at(source.x + left, source.y + rows.begin + tap), values,
              down.weights[rows.weights + tap]);
    }
    float* target = wide.data();
    for (const Filter::Run& run : across.runs) {
      Pixel sum{};
      for (int tap = 0; tap < run.length; ++tap) {
        Pixel pixel;
        std::memcpy(&pixel, &tall[size_t{3} * (run.begin - left + tap)], sizeof pixel);
        sum += pixel * across.weights[run.weights + tap];
      }
      std::memcpy(target, &sum, sizeof sum);
      target += 3;
    }
    round_row(result.at(0, y), wide.data(), wide.size() - 1);
  }
  return result;
}

}  // namespace lockstep::data
