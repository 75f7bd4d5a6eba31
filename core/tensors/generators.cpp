#include "generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/tensors/random_state.h>
#include <lockstep/io/file.h>

namespace lockstep::detail {
namespace {

/// While the CPU's default generator is borrowed, a copy of it serves all other threads.
struct Loan {
  // One random operator may call another.
  std::recursive_mutex mutex;
  std::optional<at::Generator> stand_in;
};

// It is never destroyed, since a loader's threads may outlive `main`.
Loan& loan() {
  static auto* const instance = new Loan;
  return *instance;
}

thread_local bool is_borrower = false;

at::Generator cpu_generator() { return at::detail::getDefaultCPUGenerator(); }

void draw_from_stand_in(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& generator = torch::jit::peek(
      *stack, schema.argumentIndexWithName("generator").value(), schema.arguments().size());
  std::unique_lock lock(loan().mutex, std::defer_lock);
  if (!is_borrower && generator.isNone() && !keys.has_backend(c10::BackendComponent::CUDABit)) {
    lock.lock();
    if (loan().stand_in) generator = *loan().stand_in;
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
}

}  // namespace

Scope borrow_generators(c10::Device device) {
  const std::scoped_lock lock(loan().mutex);
  const bool is_outermost = !loan().stand_in;
  if (is_outermost) {
    at::Generator generator = cpu_generator();
    const std::scoped_lock draws(generator.mutex());
    loan().stand_in = generator.clone();
  }
  return defer([is_outermost, before = RandomState(device),
                was_borrower = std::exchange(is_borrower, true)]() mutable {
    is_borrower = was_borrower;
    const std::scoped_lock lock(loan().mutex);
    before.restore();
    if (!is_outermost) return;
    at::Generator generator = cpu_generator();
    const std::scoped_lock draws(generator.mutex());
    generator.set_state(std::exchange(loan().stand_in, {})->get_state());
  });
}

// Every draw on the CPU ends in an operator that takes a generator. The factories and the composite
// operators among those only call others. The library is never destroyed, which would take the
// kernels away again.
void protect_other_threads_draws() {
  using enum c10::DispatchKey;
  static torch::Library* library = nullptr;
  if (library != nullptr) return;
  library = new torch::Library(torch::Library::IMPL, "aten", BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || !op->schema().argumentIndexWithName("generator") ||
        op->hasKernelForDispatchKey(BackendSelect) ||
        op->hasKernelForDispatchKey(CompositeImplicitAutograd)) {
      continue;
    }
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&draw_from_stand_in>());
  }
}

uint64_t seed_of_next_forward(int rank) {
  at::Generator generator = cpu_generator();
  const std::scoped_lock lock(generator.mutex());
  return io::checksum(wire::pack(generator.current_seed(), rank));
}

// The generator's state holds its seed in 64 bits, of which its numbers depend only on the low 32.
// So the high ones are free to count the forwards.
void advance_seed_of_forward() {
  at::Generator generator = cpu_generator();
  const std::scoped_lock lock(generator.mutex());
  auto* const state = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = state->engine();
  at::mt19937_data_pod data = engine.data();
  data.seed_ += uint64_t{1} << 32;
  engine.set_data(data);
  state->set_engine(engine);
}

}  // namespace lockstep::detail
