#include "replica.h"

#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/errors.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/backward/direct_linear.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/diagnose/same_model.h>
#include <lockstep/core/params/broadcast.h>

namespace lockstep::detail {
namespace {

void check_options(const DataParallelOptions& options) {
  if (options.bucket_bytes <= 0 || options.check_replicas_every <= 0) {
    throw std::invalid_argument("bucket_bytes and check_replicas_every must be positive.");
  }
  if (options.compression.value_or(at::kBFloat16) != at::kBFloat16) {
    throw std::invalid_argument("gradients can be compressed to kBFloat16 only.");
  }
}

}  // namespace

Replica::Replica(ProcessGroup group, torch::nn::Module& model, DataParallelOptions options,
                 Site site, Scope owner)
    : owner_(std::move(owner)),
      group_(std::move(group)),
      model_(model),
      options_(std::move(options)),
      site_(site),
      number_(communicator().models_attached++),
      label_suffix_(number_ == 0 ? "" : fmt::format(" (model #{})", number_ + 1)),
      buffers_(communicator(), model, site),
      non_finite_(communicator()),
      drift_(*this),
      warnings_(communicator(), model) {
  const PlainOperators plain;
  const nn::Weights weights = nn::detail::with_ties(model, std::exchange(options_.weights, {}));
  check_same_model(communicator(), model, options_, site);
  communicator().together([&] {
    check_options(options_);
    list_parameters(/*audits_devices=*/!weights);
  });
  layout_ = make_layout(*this, weights);
  fill_whole_tensors(weights);

  reducer_ = std::make_unique<Reducer>(*this, *layout_, non_finite_);
  std::vector<ParameterState*> trainable;
  for (ParameterState& parameter : parameters_) {
    if (parameter.bucket == nullptr && parameter.tensor.requires_grad()) {
      trainable.push_back(&parameter);
    }
  }
  reducer_->add_buckets(trainable);
  write_gradients_into_buckets(model);
}

Replica::~Replica() = default;

void Replica::list_parameters(bool audits_devices) {
  std::set<const void*> seen;
  for (const auto& item : model_.named_parameters()) {
    if (state_of(item.value()) != nullptr) {
      throw std::invalid_argument(fmt::format(
          "parameter \"{}\" belongs to another DistributedDataParallel. End that one first, or "
          "attach one to a module that holds both models.",
          item.key()));
    }
    if (!seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
    parameters_.emplace_back(*this, parameters_.size(), item.key(), item.value()).device =
        group_.device();
  }
  if (audits_devices) audit_devices(group_, model_);
}

// Gives values and a device to the tensors that the layout has not sharded.
void Replica::fill_whole_tensors(const nn::Weights& weights) {
  for (const ParameterState& parameter : parameters_) restore_if_detached(group_, parameter.tensor);
  communicator().together([&] {
    const Scope slow = group_.slow_section("filling the model with its weights", site_);
    for (const ParameterState& parameter : parameters_) {
      if (parameter.bucket != nullptr) continue;
      nn::detail::fill_tensor(parameter.name, parameter.tensor, weights, group_.device());
    }
    for (const auto& item : model_.named_buffers()) {
      nn::detail::fill_tensor(item.key(), item.value(), weights, group_.device());
    }
  });
}

void Replica::start() {
  const PlainOperators plain;
  std::vector<at::Tensor> whole;
  for (const ParameterState& parameter : parameters_) {
    if (shard_of(parameter.tensor).is_whole()) whole.push_back(parameter.tensor);
  }
  broadcast_tensors(communicator(), whole, 0, {.label = "the parameters", .site = site_});
  buffers_.refresh();
  if (options_.broadcast_buffers) buffers_.broadcast(0, /*same_shapes=*/true);
  buffers_.remember();
  drift_.start();
}

Totals Replica::finish_reduction(Site site, const std::optional<Totals>& leaders) {
  if (site.line() == 0) site = site_;
  const uint64_t own_shapes = buffers_.refresh();
  std::vector<std::string> notes{wire::pack(own_shapes, drift_.note())};
  const Totals totals = reducer_->finish(site, leaders, notes);
  non_finite_.conclude(site);

  bool same_shapes = true;
  for (std::string& note : notes) {
    uint64_t shapes = 0;
    std::string drift_note;
    wire::unpack(note, shapes, drift_note);
    same_shapes &= shapes == own_shapes;
    note = std::move(drift_note);
  }
  if (options_.broadcast_buffers) buffers_.broadcast(totals.first_rank, same_shapes);
  buffers_.undo_non_finite(non_finite_.found_inf());
  drift_.after_reduction(notes, site);
  non_finite_.review(/*waits=*/false);
  warnings_.after_reduction();
  return totals;
}

Totals Replica::equalize(const std::optional<Totals>& leaders) {
  const Totals totals = reducer_->equalize(leaders);
  const auto shapes = group_.all_gather(wire::pack(buffers_.refresh()), site_);
  const bool same_shapes = std::ranges::count(shapes, shapes[0]) == std::ssize(shapes);
  if (options_.broadcast_buffers) buffers_.broadcast(totals.first_rank, same_shapes);
  buffers_.undo_non_finite(at::ones_like(non_finite_.found_inf()));
  return totals;
}

void Replica::check_before_saving(Site site) {
  // On a GPU the latest verdict is still unread.
  non_finite_.review(/*waits=*/true);
  if (non_finite_.has_found_any()) {
    communicator().together(
        [&] {
          for (const ParameterState& parameter : parameters_) {
            if (shard_of(parameter.tensor).values.isfinite().all().item<bool>()) continue;
            throw std::runtime_error(fmt::format(
                "parameter \"{}\" is NaN or infinite, since a step was taken on such a gradient. "
                "Load earlier weights before you save.",
                parameter.name));
          }
        },
        site);
  }
  drift_.compare(site);
}

void Replica::detach() noexcept {
  try {
    const PlainOperators plain;
    const bool orderly =
        std::uncaught_exceptions() == 0 && !communicator().over() && !reducer_->in_backward();
    reducer_->detach();
    if (!orderly) return;
    drift_.compare_on_detaching();
    non_finite_.review(/*waits=*/true);
  } catch (const std::exception& error) {
    report(error);
    note_unthrown_failure();
  }
}

void ReplicaSet::add(const at::Tensor& tensor) {
  if (const ParameterState* const parameter = state_of(tensor)) {
    replicas_.emplace(parameter->replica.number(), &parameter->replica);
  }
}

void ReplicaSet::check_before_saving(Site site) const {
  for (const auto& [number, replica] : replicas_) replica->check_before_saving(site);
}

void ReplicaSet::after_loading() const {
  for (const auto& [number, replica] : replicas_) replica->buffers().remember();
}

}  // namespace lockstep::detail
