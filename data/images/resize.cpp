#include <algorithm>
#include <cmath>
#include <cstring>

#include <lockstep/data/images/raster.h>

namespace lockstep::data {
namespace {

// One pixel and a spare lane, which every compiler that builds LibTorch keeps in a register.
using Pixel = float __attribute__((vector_size(16)));

double bicubic(double x) {
  x = std::abs(x);
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? ((((-0.5 * x) + 2.5) * x - 4) * x) + 2 : 0;
}

double bilinear(double x) { return std::max(1 - std::abs(x), 0.0); }

// For each output position, the run of inputs that it reads and their weights.
struct Filter {
  Filter(int inputs, int outputs, int first_output, int count, Interpolation interpolation) {
    const bool cubic = interpolation == Interpolation::bicubic;
    const double scale = static_cast<double>(inputs) / outputs;
    // When shrinking, the kernel widens with the scale. That is the antialiasing.
    const double stretch = std::max(scale, 1.0);
    const double reach = (cubic ? 2 : 1) * stretch;
    for (int output = first_output; output < first_output + count; ++output) {
      const double centre = (output + 0.5) * scale;
      const int begin = std::max(static_cast<int>(std::lround(centre - reach)), 0);
      const int end = std::min(static_cast<int>(std::lround(centre + reach)), inputs);
      runs.push_back({begin, end - begin, weights.size()});
      float sum = 0;
      for (int input = begin; input < end; ++input) {
        sum += weights.emplace_back((cubic ? bicubic : bilinear)((input + 0.5 - centre) / stretch));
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

Image resize(const Image& image, Box source, int width, int height, Box window,
             Interpolation interpolation) {
  const Filter across(source.width, width, window.x, window.width, interpolation);
  const Filter down(source.height, height, window.y, window.height, interpolation);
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

void resize(const RowReader& read_row, Box source, int width, int height, Box window, float* target,
            Interpolation interpolation) {
  const Filter across(source.width, width, window.x, window.width, interpolation);
  const Filter down(source.height, height, window.y, window.height, interpolation);
  const size_t channels = read_row.channels();
  const size_t written = channels * window.width;
  const auto clip = [&](float* values) {
    if (read_row.bounded())
      std::transform(values, values + written, values,
                     [](float value) { return std::clamp(value, 0.0F, 1.0F); });
  };
  // Weighs a run of `size` floats at a time.
  const auto apply = [](const Filter& filter, const Filter::Run& run, const float* first,
                        size_t size, float* sums) {
    std::fill_n(sums, size, 0.0F);
    for (int tap = 0; tap < run.length; ++tap, first += size) {
      for (size_t at = 0; at < size; ++at)
        sums[at] += filter.weights[run.weights + tap] * first[at];
    }
  };

  const int top = down.runs.front().begin;
  const int bottom = down.runs.back().begin + down.runs.back().length;
  const int left = across.runs.front().begin;
  const int read = across.runs.back().begin + across.runs.back().length - left;
  std::vector<float> row(channels * read);
  std::vector<float> scaled(written * (bottom - top));
  for (int y = top; y < bottom; ++y) {
    read_row(source.x + left, source.y + y, read, row.data());
    float* const line = &scaled[written * (y - top)];
    for (int x = 0; x < window.width; ++x)
      apply(across, across.runs[x], &row[channels * (across.runs[x].begin - left)], channels,
            line + (channels * x));
    clip(line);
  }
  for (const Filter::Run& run : down.runs) {
    apply(down, run, &scaled[written * (run.begin - top)], written, target);
    clip(target);
    target += written;
  }
}

}  // namespace lockstep::data
