#include "replica.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/checksums.h>
#include <lockstep/core/part.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr size_t kCoalescedBytes = size_t{4} << 20;

// What a tensor is called, then its traits, each worded to follow "is".
using Description = std::vector<std::string>;

std::vector<Description> describe(const torch::nn::Module& model, const std::string& settings) {
  std::vector<Description> all{{"the configuration", settings}};
  std::map<const void*, std::string> first_names;
  const auto add = [&](const char* kind, const auto& items) {
    for (const auto& item : items) {
      const at::Tensor& tensor = item.value();
      const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), item.key());
      all.push_back({fmt::format("{} \"{}\"", kind, item.key()), fmt::format("{}", tensor.sizes()),
                     c10::toString(tensor.scalar_type()),
                     tensor.requires_grad() ? "trainable" : "frozen",
                     is_new ? "a tensor of its own" : fmt::format("tied to \"{}\"", first->second),
                     fmt::format("laid out with strides {}", tensor.strides())});
    }
  };
  add("parameter", model.named_parameters());
  add("buffer", model.named_buffers());
  return all;
}

std::string first_difference(const std::vector<Description>& here,
                             const std::vector<Description>& there) {
  const auto [ours, theirs] = std::ranges::mismatch(here, there);
  if (ours == here.end() && theirs == there.end()) return {};
  if (ours == here.end()) return fmt::format("{} exists on rank 0 but not here", theirs->front());
  if (theirs == there.end()) return fmt::format("{} exists here but not on rank 0", ours->front());
  if (ours->front() != theirs->front()) {
    return fmt::format("{} stands here where rank 0 has {}", ours->front(), theirs->front());
  }
  const auto [our_trait, their_trait] = std::ranges::mismatch(*ours, *theirs);
  return fmt::format("{} is {} here but {} on rank 0", ours->front(), *our_trait, *their_trait);
}

void broadcast_as_one(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                      const CallInfo& info) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.reshape(-1));
  const bool in_place = tensors.size() == 1 && tensors[0].is_contiguous();
  const at::Tensor all = in_place ? tensors[0] : at::cat(flat);
  communicator.run({Collective::Kind::broadcast, all, all, {}, root}, info);
  if (in_place || communicator.rank() == root) return;
  int64_t offset = 0;
  for (size_t index = 0; index < tensors.size(); offset += tensors[index++].numel()) {
    flat[index] = all.narrow(0, offset, tensors[index].numel()).view(tensors[index].sizes());
  }
  at::_foreach_copy_(tensors, flat);
}

}  // namespace

void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info) {
  if (communicator.size() == 1) return;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, size_t>> waiting;
  for (const at::Tensor& tensor : tensors) {
    auto& [batch, bytes] = waiting[tensor.scalar_type()];
    if (!batch.empty() && bytes + tensor.nbytes() > kCoalescedBytes) {
      broadcast_as_one(communicator, std::exchange(batch, {}), root, info);
      bytes = 0;
    }
    batch.push_back(tensor.variable_data());
    bytes += tensor.nbytes();
  }
  for (const auto& [dtype, rest] : waiting) {
    broadcast_as_one(communicator, rest.first, root, info);
  }
}

Replica::Replica(Communicator& communicator, torch::nn::Module& model, const std::string& settings,
                 Site site)
    : communicator_(communicator), model_(model), site_(site), buffers_(model.buffers()) {
  for (const auto& item : model.named_parameters()) {
    parameters_.push_back({.name = item.key(), .tensor = item.value()});
  }
  const auto own = describe(model, settings);
  const auto all = communicator.gather({.operation = "DistributedDataParallel", .site = site},
                                       communicator.rank() == 0 ? wire::pack(own) : "");
  communicator.together([&] {
    std::vector<Description> first;
    wire::unpack(all[0], first);
    const std::string difference = first_difference(own, first);
    if (difference.empty()) return;
    throw std::invalid_argument(difference + ". Build the same model on every rank.");
  });
}

void Replica::broadcast_parameters() {
  std::vector<at::Tensor> tensors;
  for (const Parameter& parameter : parameters_) {
    if (!part_of(parameter.tensor).begin) tensors.push_back(parameter.tensor);
  }
  broadcast_tensors(communicator_, tensors, 0, {.label = "the parameters", .site = site_});
  looks_edited();
}

void Replica::broadcast_buffers(int root) {
  broadcast_tensors(communicator_, buffers_, root, {.label = "the buffers", .site = site_});
}

void Replica::check_structure() const {
  const auto now = model_.named_parameters();
  const auto [known, found] = std::mismatch(
      parameters_.begin(), parameters_.end(), now.begin(), now.end(),
      [](const Parameter& known, const auto& item) { return known.tensor.is_same(item.value()); });
  if (known == parameters_.end() && found == now.end()) return;
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" was added, replaced or removed after DistributedDataParallel was attached. "
      "Change the model first, or attach a new one.",
      found != now.end() ? found->key() : known->name));
}

bool Replica::looks_edited() {
  bool edited = false;
  for (Parameter& parameter : parameters_) {
    if (part_of(parameter.tensor).begin) continue;
    const int64_t version = parameter.tensor._version();
    const int64_t writes = version - std::exchange(parameter.version, version);
    const void* const address = parameter.tensor.const_data_ptr();
    edited |= parameter.address != address || writes > parameter.most_writes;
    if (parameter.address != nullptr)
      parameter.most_writes = std::max(parameter.most_writes, writes);
    parameter.address = address;
  }
  return edited;
}

void Replica::check_agreement() const {
  communicator_.together([&] { check_structure(); }, site_);
  if (communicator_.size() == 1) return;
  std::vector<at::Tensor> whole;
  for (const Parameter& parameter : parameters_) {
    const Part part = part_of(parameter.tensor);
    whole.push_back(part.begin ? at::empty({0}) : part.values);
  }
  const std::vector<uint64_t> own = checksums(whole);
  const auto all =
      communicator_.gather({.operation = "comparing the replicas", .site = site_}, wire::pack(own));
  std::vector<std::vector<uint64_t>> sums(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) wire::unpack(all[rank], sums[rank]);

  for (size_t index = 0; index < parameters_.size(); ++index) {
    std::vector<int> differing;
    for (int rank = 1; rank < communicator_.size(); ++rank) {
      if (sums[rank][index] != sums[0][index]) differing.push_back(rank);
    }
    if (differing.empty()) continue;
    communicator_.throw_everywhere<std::runtime_error>(fmt::format(
        "the replicas have drifted apart: parameter \"{}\" on {} differs from rank 0's. Every rank "
        "must load and edit the same weights, and take the same optimizer steps, outside no_sync.",
        parameters_[index].name, launcher::name_ranks(differing)));
  }
}

}  // namespace lockstep::detail
