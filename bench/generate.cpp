// The time for greedy completions of fixed prompts. peer_language.py is the other side.
// usage: bench-generate MODEL NEW_TOKENS PROMPT_LENGTH…
#include <numeric>

#include <lockstep/lockstep.h>
#include <lockstep/models/causal_lm.h>

#include "timing.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  const ProcessGroup group = init_process_group({.print_table = false});
  const nn::WithoutStorage later;
  models::CausalLm model(models::read_causal_lm_config(argv[1]));
  nn::fill(*model, match_weights(*model, models::open_causal_lm_weights(argv[1])).weights,
           group.device());

  models::Sequences prompts;
  std::vector<models::Draw> draws;
  for (int row = 0; row + 3 < argc; ++row) {
    prompts.lengths.push_back(std::stoi(argv[row + 3]));
    draws.push_back({row});
  }
  prompts.tokens = at::arange(std::reduce(prompts.lengths.begin(), prompts.lengths.end())) + 1000;
  const models::GenerationOptions options{.max_new_tokens = std::stoi(argv[2])};
  int64_t checksum = 0;
  bench::result("ms", bench::milliseconds(1, group.device(), [&] {
                  checksum = 0;
                  for (const auto& tokens : model->generate(prompts, draws, options))
                    checksum += std::reduce(tokens.begin(), tokens.end());
                }));
  bench::result("checksum", static_cast<double>(checksum));
}
