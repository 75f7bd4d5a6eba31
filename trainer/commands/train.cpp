#include <lockstep/trainer/commands/commands.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/training.h>

namespace lockstep::trainer {

int train(Run& run, const StopSignals& stop) {
  run.on_rank_zero([&] {
    check_output_spares_weights(run);
    create_output_folder(run);
  });
  return Training(run, stop).run();
}

}  // namespace lockstep::trainer
