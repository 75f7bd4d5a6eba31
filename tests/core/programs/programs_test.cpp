// Any program ends as it would in one process, or with an error of lockstep's own.
// For a long run: RC_PARAMS="seed=7 max_success=20000" lockstep-run -n 2 rank_tests shm
// --gtest_filter=RandomPrograms.*
#include <rapidcheck.h>

#include <lockstep/comm/communicator.h>

#include "core/programs/run.h"

namespace lockstep::test::programs {
namespace {

/// The words that an error must have, if this program may end in one.
std::vector<std::string> allowed_refusals(const Program& program) {
  std::vector<std::string> words;
  if (program.does(Action::edit_on_one_rank)) words.emplace_back("have drifted apart");
  if (!program.broadcast_buffers && !program.data_parallel &&
      (program.has(BlockKind::updates_a_buffer) || program.has(BlockKind::reassigns_a_buffer))) {
    words.emplace_back("state\" has changed differently");
  }
  if (!program.is_sharded()) return words;
  const auto keeps_gradients = [](const Step& step) {
    return step.zero_grad.route == ZeroGrad::Route::none;
  };
  if (std::ranges::any_of(program.steps, keeps_gradients)) words.emplace_back("a step has used up");
  if (program.does(Action::share_storage)) words.emplace_back("shares its memory");
  if (std::ranges::count(program.steps, GradientEdit::replace, &Step::gradient_edit) > 0) {
    words.emplace_back("is sharded, so .grad cannot be written");
  }
  const bool uses_weights = program.does(Action::clamp) ||
                            program.does(Action::scale_through_data) ||
                            program.does(Action::torch_save_and_load);
  if (program.sharding == Sharding::full && uses_weights) words.emplace_back("is fully sharded");
  return words;
}

// The largest error that rounding explains, in weights of about 0.4 that have moved by about 0.1.
double tolerance_of(Precision precision) {
  constexpr std::array kTolerances{2e-6, 2e-5, 4e-2, 2e-2, 4e-3};
  return kTolerances.at(static_cast<size_t>(precision));
}

/// What is wrong with the program's run on this rank, if anything.
std::string fault_in(const Program& program) {
  const Outcome expected = run_in_one_process(program);
  Outcome found;
  try {
    found = run_on_ranks(program);
  } catch (const std::exception& error) {
    const std::string message = error.what();
    // The ranks can no longer shrink the program together.
    if (group().communicator().over()) std::cerr << message << '\n' << describe(program);
    const auto is_said = [&](const std::string& words) {
      return message.find(words) != message.npos;
    };
    if (std::ranges::none_of(allowed_refusals(program), is_said)) return "it threw: " + message;
    RC_TAG("refused");
    return {};
  }
  if (program.does(Action::edit_on_one_rank)) return "the drift went unnoticed";
  RC_TAG(program.data_parallel ? "equal on DataParallel" : "equal on shares");
  for (const auto& [name, value] : expected) {
    const auto real = [](const Tensor& tensor) {
      return tensor.is_complex() ? torch::view_as_real(tensor.detach())
                                 : tensor.detach().to_dense();
    };
    const double tolerance = tolerance_of(program.precision);
    const auto result = close(real(found.at(name)), real(value), tolerance, tolerance / 2);
    if (!result) return name + " is " + result.message();
  }
  return {};
}

TEST(RandomPrograms, EqualOneProcessOrAreRefused) {
  const CapturedLog quiet;
  EXPECT_TRUE(rc::check([] {
    const Program program = draw_program(ranks(), group().device());
    for (const std::string& fault : group().all_gather(fault_in(program))) {
      if (!fault.empty()) RC_FAIL(fault + "\n" + describe(program));
    }
  }));
}

}  // namespace
}  // namespace lockstep::test::programs
