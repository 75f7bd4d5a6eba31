#include "split_forward.h"

#include <lockstep/core/tensors/generators.h>
#include <lockstep/core/tensors/random_state.h>
#include <lockstep/nn/row_seeds.h>

namespace lockstep::detail {
namespace {

// The positions of the flags in the outline of the outputs. Each input has one at the end.
constexpr size_t kDrew = 0;
constexpr size_t kEditedBuffer = 1;
constexpr size_t kEditedInput = 2;

}  // namespace

SplitForward::Tensors SplitForward::run(const Leaves& inputs, const Body& body,
                                        bool restores_members) {
  // In another one's forward, the rows have been split already.
  if (group_.size() == 1 || current_region()) return body(inputs.tensors).tensors;
  ++calls_;
  const int64_t rows = check_inputs(inputs);
  const bool splits = should_split(inputs, rows);
  const Tensors own = splits ? split_inputs(inputs.tensors, rows) : inputs.tensors;
  const std::vector<WriteMark> marks(own.begin(), own.end());
  const uint64_t buffers_before = replica_->buffers.hash_of_marks();

  auto [outputs, has_drawn] = run_body(body, own, rows, splits);
  Outline outline(outputs);
  outline.flags += static_cast<char>(has_drawn);
  outline.flags += static_cast<char>(replica_->buffers.hash_of_marks() != buffers_before);
  for (size_t index = 0; index < own.size(); ++index)
    outline.flags += static_cast<char>(marks[index] != WriteMark(own[index]));
  std::vector<Outline> all = exchange(outline, "the outputs");
  const auto is_set_anywhere = [&](size_t flag) {
    return std::ranges::any_of(all, [&](const Outline& each) { return each.flags[flag] != 0; });
  };
  if (is_set_anywhere(kDrew)) advance_seed_of_forward();
  check_outputs(all);
  // No reduction is going to compare the buffers after such a forward.
  if (is_set_anywhere(kEditedBuffer) && std::ranges::none_of(outputs.tensors, has_graph))
    compare_buffers();

  if (splits && restores_members) rule_out_coincidences(outputs, all, rows, inputs.tensors, body);
  for (size_t index = 0; index < outputs.tensors.size(); ++index) {
    at::Tensor& output = outputs.tensors[index];
    if (splits) undo_squeeze(output, index, all, rows, inputs.tensors, body);
    output = splits ? combine(output, index, all, rows, inputs.tensors, body)
                    : take_from_first(coordinator_, output, Crossing::none, loss_check(index));
  }
  for (size_t index = 0; index < own.size() && splits; ++index) {
    if (is_set_anywhere(kEditedInput + index))
      pass_on_edit(inputs.tensors[index], own[index], index, rows);
  }
  return std::move(outputs.tensors);
}

std::pair<Leaves, bool> SplitForward::run_body(const Body& body, const Tensors& inputs,
                                               int64_t rows, bool splits) const {
  const uint64_t seed = seed_of_next_forward(splits ? group_.rank() : 0);
  const Scope generators = borrow_generators(group_.device());
  RandomState::seed(group_.device(), seed);
  const RandomState seeded(group_.device());

  nn::detail::Draws& draws = nn::detail::current_draws();
  const Scope all_seeds = defer([&draws, seeds = draws.seeds] { draws.seeds = seeds; });
  if (splits && draws.seeds.defined() && draws.seeds.numel() == rows) {
    const auto [begin, size] = share_of(rows, group_.rank(), group_.size());
    draws.seeds = draws.seeds.narrow(0, begin, size);
  }
  const Scope uncached = without_autocast_cache();
  const Scope region = enter_region(splits ? split_region_ : whole_region_);
  Leaves outputs = body(inputs);
  return {std::move(outputs), seeded.has_advanced()};
}

void SplitForward::compare_buffers() const {
  if (replica_->options.broadcast_buffers) return;
  const PlainOperators plain;
  replica_->buffers.refresh();
  replica_->buffers.broadcast_and_check(0, /*same_shapes=*/false, /*is_idle=*/false,
                                        replica_->late_checks);
}

std::vector<Outline> SplitForward::exchange(const Outline& own, std::string_view subject) const {
  replica_->late_checks.send();
  const Call call{.operation = fmt::format("{} of DataParallel{}", subject, replica_->suffix),
                  .site = replica_->site};
  const std::vector<std::string> messages = group_.communicator().gather(call, own.pack());
  return {messages.begin(), messages.end()};
}

DataParallelBase::DataParallelBase(const ProcessGroup& group, const ModelView& model,
                                   const DataParallelOptions& options, Site site)
    : DistributedDataParallel(group, model, options, /*sees_whole_batch=*/true, site),
      forward_(std::make_shared<SplitForward>(replica())) {
  if (group.size() > 1) protect_other_threads_draws();
}

DataParallelBase::Tensors DataParallelBase::run_on_rows(const Leaves& inputs, const Body& body,
                                                        bool restores_members) const {
  return forward_->run(inputs, body, restores_members);
}

}  // namespace lockstep::detail
