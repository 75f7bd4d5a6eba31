#include <lockstep/trainer/commands/commands.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/training_loop.h>

namespace lockstep::trainer {

int train(RunContext& run, Signals& signals) {
  run.on_rank_zero([&] {
    check_output_spares_weights(run);
    io::create_folder(run.settings.output);
  });
  return TrainingLoop(run).run(signals);
}

}  // namespace lockstep::trainer
