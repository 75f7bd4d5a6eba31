// Programs with one planted fault each, for test_simulator.py. With "mended" they lack it.
// usage: planted NAME [mended]
#include <csignal>
#include <thread>

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>

#include <lockstep/lockstep.h>

namespace {

using lockstep::ProcessGroup;
using torch::Tensor;

void wait_for(c10::cuda::CUDAStream earlier) {
  at::cuda::CUDAEvent event;
  event.record(earlier);
  event.block(c10::cuda::getCurrentCUDAStream());
}

void work_wait(const ProcessGroup& group, bool mended) {
  const Tensor x = torch::ones({100}, group.device());
  lockstep::Work work = group.all_reduce_async(x);
  // By now the collective is over and the watchdogs have seen that, which must hide nothing.
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  if (mended) work.wait();
  x.sum();
  work.wait();
}

// What a prefetcher does: copies on a side stream, and computes on the usual one.
void prefetch(const ProcessGroup& group, bool waits, bool records) {
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const Tensor sum = torch::zeros({100}, group.device());
  for (int step = 0; step < 3; ++step) {
    Tensor batch;
    {
      const c10::cuda::CUDAStreamGuard guard(side);
      batch = group.to_device(torch::ones({100}).pin_memory());
    }
    // The allocator of pinned memory asks whether that copy is over, which must hide nothing.
    torch::empty({100}, at::TensorOptions().pinned_memory(true));
    if (waits) wait_for(side);
    if (records) batch.record_stream(c10::cuda::getCurrentCUDAStream());
    sum.add_(batch);
    // Nor must the watchdogs, which see this finish.
    group.all_reduce(sum);
    std::this_thread::sleep_for(std::chrono::milliseconds(records ? 0 : 300));
  }
}

// Two streams write to columns of one matrix, which are interleaved in memory.
void columns(const ProcessGroup& group, bool mended) {
  const Tensor matrix = torch::zeros({8, 4}, group.device());
  const c10::cuda::CUDAStream usual = c10::cuda::getCurrentCUDAStream();
  for (const int first : {0, mended ? 2 : 1}) {
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    wait_for(usual);
    matrix.narrow(1, first, 2).fill_(1);
  }
}

void own_thread(const ProcessGroup& group, bool mended) {
  std::jthread([&] {
    if (mended) group.bind_thread();
    torch::ones({3}, at::kCUDA);
  }).join();
}

// LibTorch cannot go on after such a capture, so this needs a process of its own.
void wait_in_graph(const ProcessGroup& group, bool mended) {
  lockstep::nn::Linear layer(4, 4);
  layer->to(group.device());
  const auto forward = lockstep::make_graphed_callable(group, *layer, [&](const auto& in) {
    return mended ? layer(in[0]) * in[0].max() : layer(in[0]) * in[0].max().item();
  });
  for (int step = 0; step < 3; ++step)
    forward({torch::ones({2, 4}, group.device())}).sum().backward();
}

// The test makes this collective slow. The host must get past the operators that follow it.
void run_ahead(const ProcessGroup& group) {
  const Tensor x = torch::ones({3}, group.device());
  const Tensor y = (group.all_reduce(x), x * 2 + 1);
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const bool was_ahead = !stream.query() && !stream.query();  // The first answer is always no.
  std::cout << c10::str(was_ahead ? "ahead, " : "behind, ", y.sum().item<int>(), "\n");
}

void counts(const ProcessGroup& group, bool more) {
  const Tensor x = torch::ones({1, 64, 64, 64}, group.device());
  x.sum().item();
  if (!more) return;
  const Tensor large = x.new_empty({30 << 18});
  at::conv2d(x, x.view({64, 64, 8, 8}));
  group.all_reduce(x);
  x.sum().item();
}

}  // namespace

int main(int argc, char** argv) {
  const ProcessGroup group = lockstep::init_process_group({.print_table = false});
  const c10::Device gpu = group.device();
  const auto ones = [](c10::Device device) { return torch::ones({4, 4}, device); };
  const bool mended = argc > 2;
  const std::map<std::string, std::function<void()>> programs{
      {"work_wait", [&] { work_wait(group, mended); }},
      {"prefetch_wait", [&] { prefetch(group, mended, true); }},
      {"record_stream", [&] { prefetch(group, true, mended); }},
      {"columns", [&] { columns(group, mended); }},
      {"cpu_operand", [&] { ones(gpu) + ones(mended ? gpu : at::kCPU); }},
      {"cpu_weight", [&] { at::linear(ones(gpu), ones(mended ? gpu : at::kCPU)); }},
      {"gpu_0", [&] { ones(mended ? gpu : c10::Device(at::kCUDA, 0)); }},
      {"own_thread", [&] { own_thread(group, mended); }},
      {"memory", [&] { torch::empty({mended ? 1 << 20 : 1 << 27}, gpu); }},
      {"host_read", [&] { std::cout << *ones(gpu).to(mended ? at::kCPU : gpu).data_ptr<float>(); }},
      {"bad_index", [&] { ones(gpu).index_select(0, torch::tensor({mended ? 3 : 4}, gpu)).cpu(); }},
      {"cudnn_only",
       [&] {
         mended ? ones(gpu)
                : at::cudnn_affine_grid_generator(torch::ones({1, 2, 3}, gpu), 1, 1, 2, 2);
       }},
      {"sparse_kernel",
       [&] { at::_sparse_softmax(ones(at::kCPU).to_sparse().to(mended ? at::kCPU : gpu), 1); }},
      {"wait_in_graph", [&] { wait_in_graph(group, mended); }},
      {"run_ahead", [&] { run_ahead(group); }},
      {"counts", [&] { counts(group, mended); }},
      {"killed", [&] { (ones(gpu), group.barrier()), raise(SIGKILL); }}};
  programs.at(argv[1])();
}
