// The fused scan against the reference, forward and backward, at the shapes of VMamba-T's stages.
// usage: bench-scan [BATCH]
#include <ATen/Parallel.h>

#include <lockstep/models/scan.h>

#include "timing.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  const bool gpu = torch::cuda::is_available();
  const c10::Device device = gpu ? c10::Device(at::kCUDA, 0) : at::kCPU;
  const auto large = at::dtype(gpu ? at::kBFloat16 : at::kFloat).device(device);
  const int64_t usual_batch = gpu ? 128 : 2;
  const int64_t batch = argc > 1 ? std::stoi(argv[1]) : usual_batch;
  at::set_num_threads(1);

  for (const int64_t states : {1, 16}) {
    double fused = 0;
    double reference = 0;
    double bytes = 0;
    for (const int64_t side : {56, 28, 14, 7}) {
      const int64_t channels = int64_t{96} * 56 / side;
      std::vector in{at::randn({batch, side, side, channels}, large),
                     at::randn({4, batch, side, side, channels}, large),
                     -at::rand({4 * channels, states}, device),
                     at::randn({4, batch, side, side, states}, device),
                     at::randn({4, batch, side, side, states}, device),
                     at::randn({4 * channels}, device),
                     at::randn({4 * channels}, device)};
      for (const at::Tensor& tensor : in) tensor.requires_grad_();
      const at::Tensor d_y = at::randn(in[0].sizes(), device);
      const auto time = [&](const auto& scan, int calls) {
        return bench::milliseconds(calls, device, [&] {
          torch::autograd::grad({scan({in[0], in[1], in[2], in[3], in[4], in[5], in[6]})}, in,
                                {d_y});
        });
      };
      fused += time(models::cross_scan, gpu ? 10 : 2);
      if (!gpu) reference += time(models::cross_scan_reference, 1);
      // What has to move: u and delta twice, their gradients once, and y and its gradient.
      bytes += static_cast<double>((3 * (in[0].nbytes() + in[1].nbytes())) + (2 * d_y.nbytes()));
    }
    bench::result(fmt::format("fused_ms_{}", states), fused);
    bench::result(fmt::format("reference_ms_{}", states), reference);
    bench::result(fmt::format("gb_per_s_{}", states), bytes / fused / 1e6);
  }
  const at::Tensor memory = at::zeros({2, int64_t{1} << 26}, device);
  bench::result("copy_gb_per_s",
                static_cast<double>(memory.nbytes()) / 1e6 /
                    bench::milliseconds(2, device, [&] { memory[0].copy_(memory[1]); }));
}
