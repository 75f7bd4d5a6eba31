#include "same_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/params/broadcast.h>
#include <lockstep/core/params/layout.h>

namespace lockstep::detail {
namespace {

// What a tensor is called, then its traits, each worded to follow "is".
using Description = std::vector<std::string>;

std::string describe_memory(const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided) {
    return fmt::format("laid out with strides {}", tensor.strides());
  }
  return fmt::format("{} with {} stored values", c10::str(tensor.layout()),
                     dense_parts_of(tensor).back().numel());
}

std::vector<Description> describe_model(const torch::nn::Module& model,
                                        const DataParallelOptions& options) {
  std::vector<Description> all{{"the configuration", describe(options)}};
  std::map<const void*, std::string> first_names;
  const auto add = [&](const char* kind, const auto& items) {
    for (const auto& item : items) {
      const at::Tensor& tensor = item.value();
      const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), item.key());
      all.push_back({fmt::format("{} \"{}\"", kind, item.key()), fmt::format("{}", tensor.sizes()),
                     c10::toString(tensor.scalar_type()),
                     tensor.requires_grad() ? "trainable" : "frozen",
                     is_new ? "a tensor of its own" : fmt::format("tied to \"{}\"", first->second),
                     describe_memory(tensor)});
    }
  };
  add("parameter", model.named_parameters());
  if (options.broadcast_buffers) add("buffer", model.named_buffers());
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

}  // namespace

void check_same_model(Communicator& communicator, const torch::nn::Module& model,
                      const DataParallelOptions& options, Site site) {
  const auto own = describe_model(model, options);
  const auto all = communicator.gather({.operation = "DistributedDataParallel", .site = site},
                                       communicator.rank() == 0 ? wire::pack(own) : "");
  communicator.together([&] {
    std::vector<Description> first;
    wire::unpack(all[0], first);
    const std::string difference = first_difference(own, first);
    if (difference.empty()) return;
    throw std::invalid_argument(
        difference + ". Build the same model on every rank" +
        (difference.starts_with("buffer") ? ", or set broadcast_buffers = false." : "."));
  });
}

}  // namespace lockstep::detail
