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

// Bicubic overshoots. Like Pillow, this goes across first, and clips before it goes down.
void scale_across(const Filter& filter, const float* row, float* target) {
  constexpr Pixel kBlack{};
  constexpr Pixel kWhite{255, 255, 255, 255};
  for (const Filter::Run& run : filter.runs) {
    const float* const first = row + (size_t{3} * (run.begin - filter.runs.front().begin));
    Pixel sum{};
    for (int tap = 0; tap < run.length; ++tap) {
      Pixel pixel;
      std::memcpy(&pixel, first + (size_t{3} * tap), sizeof pixel);
      sum += pixel * filter.weights[run.weights + tap];
    }
    sum = sum < kBlack ? kBlack : sum;
    sum = sum > kWhite ? kWhite : sum;
    std::memcpy(target, &sum, sizeof sum);
    target += 3;
  }
}

}  // namespace

Image resize(const Image& image, Box source, int width, int height, Box window) {
  const Filter across(source.width, width, window.x, window.width);
  const Filter down(source.height, height, window.y, window.height);
  const int left = across.runs.front().begin;
  const size_t read = size_t{3} * (across.runs.back().begin + across.runs.back().length - left);
  const size_t written = size_t{3} * window.width;

  // The rows that have been scaled across, in a ring that is as deep as the filter is long.
  const int depth = std::ranges::max(down.runs, {}, &Filter::Run::length).length;
  std::vector<float> ring((written + 1) * depth);
  const auto scaled = [&](int y) { return &ring[(written + 1) * (y % depth)]; };
  std::vector<float> row(read + 1);
  std::vector<float> sums(written);

  Image result(window.width, window.height);
  int next = down.runs.front().begin;
  for (int y = 0; y < window.height; ++y) {
    const Filter::Run run = down.runs[y];
    for (; next < run.begin + run.length; ++next) {
      std::copy_n(image.at(source.x + left, source.y + next), read, row.begin());
      scale_across(across, row.data(), scaled(next));
    }
    std::ranges::fill(sums, 0.5F);
    for (int tap = 0; tap < run.length; ++tap) {
      std::transform(sums.begin(), sums.end(), scaled(run.begin + tap), sums.begin(),
                     [weight = down.weights[run.weights + tap]](float sum, float value) {
                       return sum + (weight * value);
                     });
    }
    std::ranges::transform(sums, result.at(0, y), [](float sum) {
      return static_cast<uint8_t>(std::clamp(static_cast<int>(sum), 0, 255));
    });
  }
  return result;
}

}  // namespace lockstep::data
