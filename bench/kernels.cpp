// Each fused operator by itself at the sizes of real models, with the share of a plain copy's
// bandwidth that it reaches. A CPU gets 1/32 of each batch, in fp32.
// usage: bench-kernels [WORKLOAD…]
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/models/scan.h>
#include <lockstep/ops/fused.h>
#include <lockstep/ops/products.h>

#include "timing.h"

namespace {

using namespace lockstep;
using Tensors = std::vector<at::Tensor>;
namespace fused = models::detail;

double bytes_of(const Tensors& tensors) {
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += static_cast<double>(tensor.nbytes());
  return bytes;
}

class Bench {
 public:
  Bench() : copy_ms_(milliseconds([this] { copy(); })) {
    fmt::print("A plain copy moves {:.1f} GB/s.\n\n", bytes_of({memory_}) / copy_ms_ / 1e6);
    fmt::print(
        "| workload | operator | µs | GB/s | of a copy |\n| --- | --- | --: | --: | --: |\n");
  }

  // A block of VMamba, or with a state of 16 of VM-UNet.
  void block(int64_t batch, int64_t side, int64_t channels, int64_t states) {
    const std::array map{share_of(batch), side, side, channels};
    const std::array of_states{int64_t{4}, map[0], side, side, states};
    const int64_t pixels = map[0] * side * side;
    time("cross_scan",
         {narrow(map), narrow({4, map[0], side, side, channels}),
          -wide({4 * channels, states}).abs(), wide(of_states), wide(of_states),
          wide({4 * channels}), wide({4 * channels})},
         [](const Tensors& in) {
           return Tensors{models::cross_scan({in[0], in[1], in[2], in[3], in[4], in[5], in[6]})};
         });
    time("add_norm", {wide(map), narrow(map), wide({channels}), wide({channels})},
         [](const Tensors& in) {
           const auto [sum, normed] =
               fused::add_norm(in[0], {in[1]}, {in[2], in[3], in[1].scalar_type()});
           return Tensors{sum, normed};
         });
    time("conv_silu", {narrow(map), wide({channels, 1, 3, 3})},
         [](const Tensors& in) { return Tensors{fused::conv_silu(in[0], in[1], {})}; });
    time("bias_gelu", {narrow({pixels, 4 * channels}), wide({4 * channels})},
         [](const Tensors& in) { return Tensors{fused::bias_gelu(in[0], in[1])}; });

    const Tensors thin{narrow({4, pixels, channels}), narrow({4, pixels, channels / 16}),
                       wide({4, channels, channels / 16})};
    print("the gradient of dt_projs", bytes_of(thin),
          milliseconds([&] { nn::detail::deep_product_into(thin[2], thin[0].mT(), thin[1]); }));
  }

  // A layer of Qwen2.5-7B.
  void layer(int64_t all_tokens) {
    const int64_t tokens = share_of(all_tokens);
    // Its weight is frozen, as under LoRA.
    const fused::Norm norm{.weight = narrow({3584}), .dtype = dtype_, .centres = false};
    time("add_norm", {narrow({tokens, 3584}), narrow({tokens, 3584})}, [&](const Tensors& in) {
      const auto [sum, normed] = fused::add_norm(in[0], {in[1]}, norm);
      return Tensors{sum, normed};
    });
    time("LibTorch's add and rms_norm", {narrow({tokens, 3584}), narrow({tokens, 3584})},
         [&](const Tensors& in) {
           const at::Tensor sum = in[0] + in[1];
           return Tensors{sum, at::rms_norm(sum, {3584}, norm.weight)};
         });
    time("swiglu", {narrow({tokens, 18944}), narrow({tokens, 18944})},
         [](const Tensors& in) { return Tensors{fused::swiglu(in[0], in[1])}; });
    const fused::Mask mask{at::arange(tokens, at::dtype(at::kLong).device(norm.weight.device())), 0,
                           0.1};
    time("dropout", {narrow({tokens, 3584})},
         [&](const Tensors& in) { return Tensors{fused::masked(in[0], mask)}; });
    time("LibTorch's dropout", {narrow({tokens, 3584})},
         [](const Tensors& in) { return Tensors{at::dropout(in[0], 0.1, true)}; });
    print("dropout_mask", bytes_of({wide({tokens, 512})}),
          milliseconds([&] { fused::values_of(mask, {tokens, 512}); }));
    const at::Tensor angles = narrow({tokens, 1, 64});
    time("rope", {narrow({1, tokens, 28, 128})},
         [&](const Tensors& in) { return Tensors{fused::rope(in[0], angles, angles)}; });
    const Tensors chunk{wide({tokens, 16384}), wide({tokens, 1})};
    print("shifted_exp", bytes_of(chunk) + bytes_of({chunk[0].to(dtype_)}),
          milliseconds([&] { fused::shifted_exp(chunk[0], chunk[1], {}, dtype_); }));
  }

  std::string workload;

 private:
  int64_t share_of(int64_t size) const {
    return std::max<int64_t>(size / (device_.is_cpu() ? 32 : 1), 1);
  }
  at::Tensor wide(at::IntArrayRef shape) const { return at::randn(shape, device_); }
  at::Tensor narrow(at::IntArrayRef shape) const { return wide(shape).to(dtype_); }
  void copy() const { memory_[0].copy_(memory_[1]); }

  // On a GPU, a copy before each call empties the L2 cache, and lets the host get ahead.
  double milliseconds(const bench::Timed& work) const {
    if (device_.is_cpu()) return bench::milliseconds(3, device_, work);
    const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_);
    std::vector<double> times;
    for (int call = 0; call < 11; ++call) {
      c10::Event start(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
      c10::Event end(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
      for (int again = 0; again < 3; ++again) copy();
      start.record(stream);
      work();
      end.record(stream);
      end.synchronize();
      times.push_back(start.elapsedTime(end));
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  // The bytes are those that have to move: of the inputs and the results, and backward of the
  // tensors that are saved, the results' gradients and the inputs'.
  void time(const std::string& name, Tensors inputs,
            const std::function<Tensors(const Tensors&)>& work) {
    for (at::Tensor& input : inputs) input.requires_grad_();
    const Tensors results = work(inputs);
    Tensors of_results;
    for (const at::Tensor& result : results) of_results.push_back(at::randn_like(result));
    print(name, bytes_of(inputs) + bytes_of(results), milliseconds([&] { work(inputs); }));
    const auto backward = [&] {
      return torch::autograd::grad(results, inputs, of_results, /*retain_graph=*/true);
    };
    // The two terms of a sum may share their gradient.
    Tensors gradients = backward();
    if (gradients.size() > 1 && gradients[1].is_alias_of(gradients[0]))
      gradients.erase(gradients.begin());
    // A norm saves its sum, a rotation nothing, and the others their inputs.
    const double saved =
        name == "rope" ? 0 : bytes_of(results.size() > 1 ? Tensors{results[0]} : inputs);
    print(name + ", backward", saved + bytes_of(of_results) + bytes_of(gradients),
          milliseconds(backward));
  }

  void print(const std::string& name, double bytes, double ms) const {
    fmt::print("| {} | {} | {:.1f} | {:.1f} | {:.0f}% |\n", workload, name, 1000 * ms,
               bytes / ms / 1e6, 100 * (bytes / ms) / (bytes_of({memory_}) / copy_ms_));
    std::fflush(stdout);
  }

  c10::Device device_ = torch::cuda::is_available() ? c10::Device(at::kCUDA, 0) : at::kCPU;
  at::ScalarType dtype_ = device_.is_cpu() ? at::kFloat : at::kBFloat16;
  at::Tensor memory_ = at::ones({2, int64_t{1} << 26}, device_);
  double copy_ms_;
};

}  // namespace

int main(int argc, char** argv) {
  Bench bench;
  // VMamba-T's third stage has 8 of its 14 blocks.
  const std::map<std::string, std::function<void()>> workloads{
      {"vmamba-128", [&] { bench.block(128, 56, 96, 1); }},
      {"vmamba-128-stage-3", [&] { bench.block(128, 14, 384, 1); }},
      {"vmamba-8", [&] { bench.block(8, 56, 96, 1); }},
      {"vm-unet-32", [&] { bench.block(32, 64, 192, 16); }},
      {"vm-unet-2", [&] { bench.block(2, 64, 192, 16); }},
      {"7b-4096", [&] { bench.layer(4096); }}};
  const std::set<std::string> chosen(argv + 1, argv + argc);
  for (const auto& [name, workload] : workloads) {
    if (!chosen.empty() && !chosen.contains(name)) continue;
    bench.workload = name;
    workload();
  }
}
