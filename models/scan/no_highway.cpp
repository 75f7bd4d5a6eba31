#include <lockstep/models/scan/thread.h>

namespace lockstep::models::scan {

void run_on_cpu(Pass pass, const Problem<float>& problem, int sample, int first, int last) {
  const auto scan =
      pass == Pass::forward ? scan_forward<OneLane, float> : scan_backward<OneLane, float>;
  for (int channel = first; channel < last; ++channel) {
    for (int route = 0; route < kRoutes; ++route) scan({true}, problem, route, sample, channel);
  }
}

}  // namespace lockstep::models::scan
