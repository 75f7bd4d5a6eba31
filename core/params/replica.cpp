#include "replica.h"

#include <fmt/format.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/tensors/across_ranks.h>

namespace lockstep::detail {
namespace {

void require_same_model(const Replica& replica) {
  const DataParallelOptions& options = replica.options;
  std::vector<Description> all{
      {"the configuration",
       fmt::format("sharding {}, buckets of {} bytes, compression {}, a check every {}, "
                   "broadcast_buffers {}, sync_batch_norm {}, dim {} and scalars {}",
                   static_cast<int>(options.sharding), options.bucket_bytes,
                   options.compression ? c10::toString(*options.compression) : "none",
                   options.check_replicas_every,
                   options.broadcast_buffers ? fmt::to_string(*options.broadcast_buffers) : "unset",
                   options.sync_batch_norm, options.dim, static_cast<int>(options.scalars))}};
  std::map<const void*, std::string> first_names;
  const auto add = [&](const char* kind, const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name);
      all.push_back(describe_tensor(fmt::format("{} \"{}\"", kind, name), tensor));
      all.back().push_back(is_new ? "a tensor of its own"
                                  : fmt::format("tied to \"{}\"", first->second));
    }
  };
  const Call call{
      .operation = replica.sees_whole_batch ? "DataParallel" : "DistributedDataParallel",
      .site = replica.site};
  add("parameter", replica.named_parameters);
  require_same(replica.communicator(), call, std::exchange(all, {}),
               "Build the same model on every rank.");
  if (replica.shares_buffers()) add("buffer", replica.model.buffers());
  require_same(replica.communicator(), call, all,
               "Build the same model on every rank, or set broadcast_buffers = false.");
}

}  // namespace

Replica::Replica(ProcessGroup given_group, ModelView given_model, DataParallelOptions given_options,
                 bool sees_whole_batch, Site given_site)
    : group(std::move(given_group)),
      model(std::move(given_model)),
      options(std::move(given_options)),
      sees_whole_batch(sees_whole_batch),
      site(given_site),
      number(communicator().models_attached++),
      suffix(number == 0 ? "" : fmt::format(" (model #{})", number + 1)),
      buffers(communicator(), model, site) {
  const PlainOperators plain;
  const nn::Weights weights =
      nn::detail::with_ties(model.state_dict(), std::exchange(options.weights, {}));
  require_same_model(*this);
  group.together(
      [&] {
        if (options.bucket_bytes <= 0 || options.check_replicas_every <= 0)
          throw std::invalid_argument("bucket_bytes and check_replicas_every must be positive.");
        if (options.compression.value_or(at::kBFloat16) != at::kBFloat16)
          throw std::invalid_argument("gradients can be compressed to kBFloat16 only.");
        for (const auto& [name, tensor] : nn::detail::without_ties(named_parameters))
          parameters.emplace_back(*this, name, tensor);
        if (!weights) audit_devices(group, model);
      },
      site);
  layout = make_layout(*this, weights);

  // The layout has filled the parameters that it has put in buckets.
  for (const Parameter& parameter : parameters) restore_if_detached(group, parameter.tensor);
  group.together(
      [&] {
        const Scope slow = group.slow_section("filling the model with its weights", site);
        for (const Parameter& each : parameters) {
          if (each.bucket == nullptr)
            nn::detail::fill_tensor(each.name, each.tensor, weights, group.device());
        }
        for (const auto& [name, tensor] : model.buffers())
          nn::detail::fill_tensor(name, tensor, weights, group.device());
      },
      site);
}

std::vector<Parameter*> Replica::select(const std::function<bool(const Parameter&)>& test) {
  std::vector<Parameter*> selected;
  for (Parameter& parameter : parameters) {
    if (!test || test(parameter)) selected.push_back(&parameter);
  }
  return selected;
}

void Replica::start() {
  const PlainOperators plain;
  std::vector<at::Tensor> whole;
  for (const Parameter& parameter : parameters) {
    if (shard_of(parameter.tensor).is_whole()) whole.push_back(parameter.tensor);
  }
  broadcast_tensors(communicator(), whole, 0, {.label = "the parameters", .site = site});
  buffers.refresh();
  if (shares_buffers()) buffers.broadcast(0, /*same_shapes=*/true);
  buffers.remember();
  use_linear_shortcuts(model);
}

void Replica::check_structure() const {
  const NamedTensors now = model.parameters();
  const auto [known, found] = std::ranges::mismatch(
      named_parameters, now,
      [](const auto& one, const auto& other) { return one.second.is_same(other.second); });
  if (known == named_parameters.end() && found == now.end()) return;
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" was added, replaced or removed after DistributedDataParallel was attached. "
      "Change the model first, or attach a new one.",
      (found != now.end() ? *found : *known).first));
}

void Replica::check_before_saving(Site where) {
  // After a failure, these checks could be about collectives that never took place.
  if (!communicator().over()) {
    layout->check_writes();
    late_checks.settle(where);
  }
  for (const auto& observer : observers) observer->on_save(where);
}

void ReplicaSet::add(const at::Tensor& tensor) {
  if (const Parameter* const parameter = find_parameter(tensor))
    by_number.emplace(parameter->replica.number, &parameter->replica);
}

void ReplicaSet::check_before_saving(Site site) const {
  for (const auto& [number, replica] : by_number) replica->check_before_saving(site);
}

}  // namespace lockstep::detail
