#include "core/programs/model.h"

namespace lockstep::test::programs {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct ThrowsInBackward : torch::autograd::Function<ThrowsInBackward> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& x) { return x.clone(); }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& /*gradients*/) {
    throw PretendedFailure();
  }
};

// A user's own checkpointing, which runs a backward inside backward.
struct Reentrant : torch::autograd::Function<Reentrant> {
  static Tensor forward(AutogradContext* context, const Tensor& x, RandomBlock* block) {
    context->save_for_backward({x});
    context->saved_data["block"] = std::bit_cast<int64_t>(block);
    return block->forward(x);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const at::AutoGradMode enable(true);
    std::bit_cast<RandomBlock*>(context->saved_data["block"].toInt())
        ->forward(x)
        .backward(gradients[0]);
    return {x.grad(), {}};
  }
};

}  // namespace

at::ScalarType dtype_of_weights(const Program& program) {
  if (program.precision == Precision::fp64) return at::kDouble;
  return program.precision == Precision::bf16_weights ? at::kBFloat16 : at::kFloat;
}

RandomBlock::RandomBlock(BlockKind kind, const RandomBlock* first, at::TensorOptions options)
    : kind(kind) {
  // A large eps keeps the statistics of two rows from amplifying rounding errors.
  if (kind == BlockKind::batch_norm) norm_ = register_module("norm", nn::BatchNorm(kWidth, 0.5));
  to(options.device(), options.dtype().toScalarType());
  const Tensor values = torch::rand({kWidth}).to(options);
  switch (kind) {
    case BlockKind::tied_to_the_first:
      weight_ = register_parameter("tied", (first != nullptr ? first : this)->down->bias);
      break;
    case BlockKind::complex_weight:
      weight_ = register_parameter("turn", torch::view_as_complex(values.view({-1, 2})).clone());
      break;
    case BlockKind::integer_weight:
      weight_ = register_parameter("codes", (values * 8).to(at::kChar), /*requires_grad=*/false);
      break;
    case BlockKind::updates_a_buffer:
    case BlockKind::reassigns_a_buffer:
      buffer_ = &register_buffer("state", values);
      break;
    case BlockKind::expanded_buffer:
      buffer_ = &register_buffer("rows", values.expand({3, kWidth}));
      break;
    case BlockKind::sparse_buffer:
      buffer_ = &register_buffer("graph", values.diag().roll(1, 0).to_sparse());
      break;
    default:
      break;
  }
}

Tensor RandomBlock::forward(const Tensor& x) {
  return run({x}, [this](const Tensors& inputs) { return body(inputs[0]); });
}

Tensor RandomBlock::body(const Tensor& x) {
  switch (kind) {
    case BlockKind::returns_its_input:
      return x;
    case BlockKind::side_loss_first:
      side_loss = up(x).square().sum(1);
      return x + mix(x);
    case BlockKind::side_loss_last: {
      Tensor output = x + mix(x);
      side_loss = down(x).square().sum(1);
      return output;
    }
    case BlockKind::returns_a_view:
      return mix(x).view({x.size(0), 2, kWidth / 2}).flatten(1);
    case BlockKind::edits_its_input:
      return mix(x.mul_(1.5));
    case BlockKind::takes_a_derivative: {
      if (!at::GradMode::is_enabled()) return mix(x);
      const Tensor inner = x + 0;
      return x + torch::autograd::grad({mix(inner).sum()}, {inner}, {}, true, true)[0];
    }
    case BlockKind::tied_to_the_first:
      return x + mix(x) * weight_;
    case BlockKind::dropout:
      return x + torch::dropout(mix(x), 0.3, is_training());
    case BlockKind::batch_norm:
      return x + norm_(mix(x));
    case BlockKind::updates_a_buffer:
      return x + mix(x) * buffer_->mul_(0.9).add_(0.05).clone();
    case BlockKind::reassigns_a_buffer:
      *buffer_ = 0.9 * *buffer_ + 0.05;
      return x + mix(x) * *buffer_;
    case BlockKind::expanded_buffer:
      return x + mix(x) * (*buffer_)[1];
    case BlockKind::sparse_buffer:
      return x + mix(buffer_->mm(x.t()).t());
    case BlockKind::complex_weight: {
      const Tensor pairs = mix(x).view({x.size(0), kWidth / 2, 2});
      const Tensor numbers = torch::complex(pairs.select(2, 0), pairs.select(2, 1)) * weight_;
      return x + torch::cat({torch::real(numbers), torch::imag(numbers)}, 1);
    }
    case BlockKind::integer_weight:
      return x + mix(x) * weight_ / 8;
    default:
      return x + mix(x);
  }
}

RandomModel::RandomModel(const Program& program) {
  if (program.hooks_a_weight) {
    // A clamp is exact only if the ranks reduce the very gradients that one process has.
    const auto fails = [](const Step& step) {
      return std::ranges::any_of(step.batch[0],
                                 [](auto& micro) { return micro.throws_after.has_value(); });
    };
    const bool clamps = program.syncs_every_backward &&
                        program.precision != Precision::fp16_scaled &&
                        std::ranges::none_of(program.steps, fails);
    head->weight.register_hook([clamps](const Tensor& gradient) {
      return clamps ? gradient.clamp(-0.1, 0.1) : gradient / 2;
    });
  }
  const auto options = at::dtype(dtype_of_weights(program)).device(group().device());
  to(options.device(), dtype_of_weights(program));
  for (const Tensor& parameter : stem->parameters()) parameter.set_requires_grad(false);
  for (const BlockKind kind : program.blocks) {
    const RandomBlock* const first = blocks_.empty() ? nullptr : blocks_[0].get();
    blocks_.push_back(register_module(std::to_string(blocks_.size()),
                                      std::make_shared<RandomBlock>(kind, first, options)));
  }
}

RandomModel::Outputs RandomModel::forward(const Tensor& input, const MicroBatch& micro, bool throws,
                                          bool uses_lockstep) {
  std::vector<Tensor> terms;
  Tensor x = stem(input);
  for (size_t position = 0; position <= micro.path.size(); ++position) {
    if (throws && position == micro.throws_after) x = ThrowsInBackward::apply(x);
    if (position == micro.path.size()) break;
    const auto [index, way] = micro.path[position];
    RandomBlock* const block = blocks_[index].get();
    Tensor y;
    if (way == Way::reentrant) {
      y = Reentrant::apply(x, block);
    } else if (way == Way::recomputed && uses_lockstep) {
      y = recompute_in_backward(*block, {x}, [block](auto& in) { return block->forward(in[0]); });
    } else {
      y = block->forward(x);
    }
    x = block->kind == BlockKind::returns_a_view ? y.add_(x) : y;
    if (block->side_loss.defined()) terms.push_back(std::exchange(block->side_loss, {}) / 8);
  }
  return {head(x.tanh()), terms};
}

}  // namespace lockstep::test::programs
