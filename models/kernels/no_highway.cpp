#include <lockstep/models/kernels/thread_lanes.h>

namespace lockstep::models::kernels {
namespace {

#include <lockstep/models/kernels/all.inl>

struct OneThread {
  static constexpr int kThreads = 1;

  static int index() { return 0; }
  static float exchange(float value, int /*distance*/) { return value; }
  static void add_atomically(float* target, float value) { *target += value; }
};

}  // namespace

void run_on_cpu(const AnyProblem& problem, int64_t task) {
  std::visit([task](const auto& each) { run_task<ThreadLanes<OneThread, 1>, void>(each, task); },
             problem);
}

}  // namespace lockstep::models::kernels
