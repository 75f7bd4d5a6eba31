#include <lockstep/data/prefetch.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

struct Counting : data::Dataset {
  int64_t size() const override { return 100; }
  data::Batch load(const data::Request& request) const override {
    if (request.epoch == 50) throw std::invalid_argument("sample 50 is bad");
    std::this_thread::sleep_for(std::chrono::microseconds(request.epoch % 3 * 300));
    const Tensor values =
        torch::full({1000}, request.epoch, at::TensorOptions().pinned_memory(request.pinned));
    return {{{"input", values}}};
  }
};

void expect_in_order(c10::Device device) {
  for (const int workers : {0, 1, 4}) {
    const Counting dataset;
    int64_t asked = 0;
    data::Prefetcher prefetcher(
        dataset, [&] { return data::Request{.epoch = asked++}; }, device, workers);
    // Read only at the end, since a wait for the GPU would hide a missing one between its streams.
    const Tensor all = torch::empty({50, 1000}, device);
    for (int64_t index = 0; index < 50; ++index) {
      const Tensor input = prefetcher.next()["input"];
      EXPECT_EQ(input.device(), device);
      all[index].copy_(input);
      EXPECT_LE(asked, index + workers + 1);
    }
    EXPECT_TRUE(close(all, torch::arange(50).unsqueeze(1).expand({50, 1000}), 0));
    EXPECT_EQ(error_of([&] { prefetcher.next(); }), "sample 50 is bad");
  }
}

TEST(Prefetcher, KeepsTheOrderStaysBoundedAndPassesErrorsOn) { expect_in_order(at::kCPU); }

TEST(GpuPrefetcher, CopiesInOrder) { expect_in_order({at::kCUDA, 0}); }

}  // namespace
}  // namespace lockstep::test
