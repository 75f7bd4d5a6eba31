// The scan's kernels as two private operators, and their derivative. `torch.compile` traces all
// that lies above them with tensors that have no values, and whose sizes may be symbols.
#include <torch/library.h>

#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/scan.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

using Tensors = std::vector<at::Tensor>;
/// Both operators take the tensors of a `CrossScan`, and the fields of `Settings` as numbers.
using ScanOperator = Tensors(at::TensorList, at::IntArrayRef);

struct Settings {
  static Settings read(at::IntArrayRef n) {
    return {{n[0] != 0, n[1] != 0, n[2] != 0},
            n[3] != 0,
            n[4] == 0 ? std::nullopt : std::optional(ScanPlan{n[4], n[5], n[6] != 0})};
  }
  std::vector<int64_t> numbers() const {
    const ScanPlan given = plan.value_or(ScanPlan{.chunks = 0});
    return {variant.is_crossed, variant.has_logs,        variant.has_softplus, wants_last_state,
            given.chunks,       given.channels_per_task, given.routes_at_once};
  }
  ScanPlan plan_for(const ScanInputs& in) const {
    return plan ? *plan : plan_scan(in.u.sizes(), in.A.size(0), in.u.device());
  }

  ScanVariant variant;
  bool wants_last_state;
  std::optional<ScanPlan> plan;
};

ScanInputs kernel_inputs(at::TensorList in, const ScanVariant& variant) {
  using kernels::packed;
  const auto by_pixel = [](const at::Tensor& x) {
    // Unlike `flatten`, this gives a dimension of size 1 the usual stride.
    return packed(x).view({-1}).view({x.size(0), x.size(1) * x.size(2) * x.size(3), x.size(4)});
  };
  return {packed(in[0]), packed(in[1]), packed(in[2].t()), by_pixel(in[3]),     by_pixel(in[4]),
          packed(in[5]), packed(in[6]), variant.has_logs,  variant.has_softplus};
}

// Its size is the same on all devices, since a tracer does not show which one it stands for.
at::Tensor room_for_states(const at::Tensor& delta, const at::Tensor& A) {
  const int steps = A.sym_size(1) == 1 ? kernels::kShortSegment : kernels::kSegment;
  const c10::SymInt pixels = delta.sym_size(2) * delta.sym_size(3);
  return A.new_empty_symint({delta.sym_size(1) * (pixels / steps + 1) * A.sym_numel()});
}

// It goes on from the last state that the kernel has saved, which is at most a segment earlier.
at::Tensor last_state(at::TensorList in, const at::Tensor& saved, bool has_softplus) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t first = saved.size(2) * steps_of_segment(saved.size(3), saved.device());
  const auto tail = [&](const at::Tensor& x) {
    return x.flatten(2, 3).slice(2, first).to(at::kFloat);
  };
  const auto by_group = [&](const at::Tensor& x) {
    return x.unflatten(0, {saved.size(0), -1}).unsqueeze(1);
  };
  at::Tensor d = tail(in[1]) + by_group(in[6]).unsqueeze(2);
  if (has_softplus) d = at::softplus(d);
  const at::Tensor rates = by_group(in[2]);
  const at::Tensor later = d.flip(2).cumsum(2).flip(2) - d;
  const at::Tensor written = (d * tail(in[0])).unsqueeze(4) * tail(in[3]).unsqueeze(3);
  at::Tensor h = ((later.unsqueeze(4) * rates.unsqueeze(2)).exp() * written).sum(2);
  if (first > 0) h += (d.sum(2).unsqueeze(3) * rates).exp() * saved.select(2, -1).mT();
  return h.contiguous();
}

// Returns y, the saved states, and the last state if that is wanted.
Tensors run_forward(at::TensorList tensors, at::IntArrayRef numbers) {
  const Settings settings = Settings::read(numbers);
  const ScanInputs in = kernel_inputs(tensors, settings.variant);
  if (!settings.plan) check_scan(in.u.device(), in.u.scalar_type(), in.A.size(0), settings.variant);
  const at::Tensor room = room_for_states(tensors[1], tensors[2]);
  const auto [y, saved] = scan_forward(in, settings.plan_for(in), room);
  if (!settings.wants_last_state) return {y, room};
  return {y, room, last_state(tensors, saved, settings.variant.has_softplus)};
}

Tensors shapes_of_forward(at::TensorList in, at::IntArrayRef numbers) {
  const c10::SymIntArrayRef sizes = in[1].sym_sizes();
  Tensors outputs{in[2].new_empty_symint(in[0].sym_sizes()), room_for_states(in[1], in[2])};
  if (Settings::read(numbers).wants_last_state)
    outputs.push_back(in[2].new_empty_symint({sizes[0], sizes[1], sizes[4], in[2].sym_size(1)}));
  return outputs;
}

// The saved states and y's gradient follow the inputs. Returns the fields of `ScanGradients`.
Tensors run_backward(at::TensorList tensors, at::IntArrayRef numbers) {
  const Settings settings = Settings::read(numbers);
  const ScanInputs in = kernel_inputs(tensors, settings.variant);
  const ScanGradients d = scan_backward(in, tensors[7], tensors[8], settings.plan_for(in));
  return {d.u, d.delta, kernels::sum_of_parts(d.states), d.parameters};
}

Tensors shapes_of_backward(at::TensorList in, at::IntArrayRef /*numbers*/) {
  const at::Tensor& A = in[2];
  const c10::SymIntArrayRef sizes = in[1].sym_sizes();
  return {A.new_empty_symint(in[0].sym_sizes()), in[1].new_empty_symint(sizes),
          A.new_empty_symint({sizes[0], sizes[1] * sizes[2] * sizes[3], 2 * A.sym_size(1)}),
          A.new_empty_symint({A.sym_size(1) + 2, A.sym_size(0)})};
}

auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<ScanOperator>();
}

Tensors call_forward(at::TensorList tensors, at::IntArrayRef numbers) {
  static const auto kOperator = find_operator("lockstep::_scan_forward");
  return kOperator.call(tensors, numbers);
}

struct FusedScan : torch::autograd::Function<FusedScan> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs, at::IntArrayRef numbers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensors outputs = call_forward(inputs, numbers);
    Tensors saved = inputs.vec();
    saved.push_back(outputs[1]);
    context->save_for_backward(saved);
    context->saved_data["settings"] = numbers;
    context->mark_non_differentiable({outputs.begin() + 1, outputs.end()});
    context->set_materialize_grads(false);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    static const auto kOperator = find_operator("lockstep::_scan_backward");
    Tensors in = context->get_saved_variables();
    if (!gradients[0].defined()) return Tensors(in.size());
    const std::vector<int64_t> numbers = context->saved_data["settings"].toIntVector();
    if (at::GradMode::is_enabled()) {
      in.back().reset();
      return backward_of_plain(in, gradients[0], [&](const Tensors& x) {
        return plain_scan({x[0], x[1], x[2], x[3], x[4], x[5], x[6]},
                          Settings::read(numbers).variant);
      });
    }
    in.push_back(gradients[0]);
    const Tensors all = kOperator.call(in, numbers);
    const ScanGradients d{all[0], all[1], all[2], all[3]};
    const Tensors of_states = d.states.chunk(2, 2);
    return {d.u,
            d.delta,
            d.of_rates(),
            of_states[0].reshape_as(in[3]),
            of_states[1].reshape_as(in[4]),
            d.of_skip(),
            d.of_bias(),
            {}};
  }
};

Tensors record_forward(at::TensorList tensors, at::IntArrayRef numbers) {
  return FusedScan::apply(tensors, numbers);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  using enum c10::DispatchKey;
  library.def("_scan_forward(Tensor[] inputs, int[] settings) -> Tensor[]");
  library.impl("_scan_forward", Autograd, TORCH_FN(record_forward));
  library.impl("_scan_forward", CompositeExplicitAutograd, TORCH_FN(run_forward));
  library.impl("_scan_forward", Meta, TORCH_FN(shapes_of_forward));
  library.def("_scan_backward(Tensor[] inputs, int[] settings) -> Tensor[]");
  library.impl("_scan_backward", CompositeExplicitAutograd, TORCH_FN(run_backward));
  library.impl("_scan_backward", Meta, TORCH_FN(shapes_of_backward));
}

std::pair<at::Tensor, at::Tensor> fused_scan(const CrossScan& inputs, const ScanVariant& variant,
                                             const std::optional<ScanPlan>& plan,
                                             bool wants_last_state) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  const auto fp32 = [](const at::Tensor& x) { return x.to(at::kFloat).contiguous(); };
  const Tensors outputs = call_forward(
      {u.contiguous(), delta.contiguous(), A.to(at::kFloat), fp32(B), fp32(C), fp32(D), fp32(bias)},
      Settings{variant, wants_last_state, plan}.numbers());
  return {outputs[0], wants_last_state ? outputs[2] : at::Tensor()};
}

// The map has more than one segment and more than one run of channels, and the last of each is
// short.
Trial scan_trial(TrialValues& random, at::ScalarType dtype, int64_t states, const ScanPlan& plan,
                 const ScanVariant& variant) {
  const at::Tensor logs = random({160, states}, at::kFloat, false);
  const at::Tensor u =
      variant.is_crossed ? random({2, 5, 7, 40}, dtype) : random({4, 2, 5, 7, 40}, dtype);
  // Without softplus, a negative step would make the state grow beyond bounds.
  const auto step = [&](const at::Tensor& x) {
    return variant.has_softplus ? x : x.detach().abs().requires_grad_();
  };
  const auto scan_of = [](const Tensors& x) {
    return CrossScan{x[0], x[1], x[2], x[3], x[4], x[5], x[6]};
  };
  return {{u, step(random({4, 2, 5, 7, 40}, dtype)),
           (variant.has_logs ? logs : -logs.exp()).requires_grad_(), random({4, 2, 5, 7, states}),
           random({4, 2, 5, 7, states}), random({160}), step(random({160}))},
          [=](const Tensors& in) { return Tensors{fused_scan(scan_of(in), variant, plan).first}; },
          [=](const Tensors& in) { return Tensors{plain_scan(scan_of(in), variant)}; }};
}

void check_scan(c10::Device device, at::ScalarType dtype, int64_t states,
                const ScanVariant& variant) {
  const bool at_once = !at::globalContext().deterministicAlgorithms();
  check_at_first_use(
      variant.is_crossed ? "cross_scan" : "selective_scan", device,
      {static_cast<int64_t>(dtype), states, variant.has_logs, variant.has_softplus, at_once},
      [&](TrialValues& random) {
        std::vector<Trial> trials;
        for (const int64_t chunks : {1, 2}) {
          const ScanPlan plan{.chunks = chunks, .routes_at_once = at_once};
          trials.push_back(scan_trial(random, dtype, states, plan, variant));
        }
        return trials;
      });
}

}  // namespace lockstep::models::detail
