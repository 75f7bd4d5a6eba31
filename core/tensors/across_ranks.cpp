#include "across_ranks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/io/file.h>

namespace lockstep::detail {
namespace {

constexpr size_t kCoalescedBytes = size_t{4} << 20;
// This bounds the temporary memory of a checksum, which is 16 bytes a word.
constexpr int64_t kWordsAtOnce = int64_t{1} << 20;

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

uint64_t checksum_on_host(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.resolve_conj().contiguous();
  return io::checksum({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

// The bits as integers of at most 32 bits. The width depends on the dtype alone, since the same
// tensor may be aligned differently on another rank.
at::Tensor words_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.contiguous().as_strided({tensor.numel()}, {1});
  if (tensor.itemsize() >= 4) return flat.view(at::kInt);
  return flat.view(tensor.itemsize() == 2 ? at::kShort : at::kByte);
}

std::string first_difference(const std::vector<Description>& here,
                             const std::vector<Description>& there) {
  const auto [ours, theirs] = std::ranges::mismatch(here, there);
  if (ours == here.end()) return fmt::format("{} exists on rank 0 but not here", theirs->front());
  if (theirs == there.end()) return fmt::format("{} exists here but not on rank 0", ours->front());
  if (ours->front() != theirs->front()) {
    return fmt::format("{} stands here where rank 0 has {}", ours->front(), theirs->front());
  }
  const auto [our_trait, their_trait] = std::ranges::mismatch(*ours, *theirs);
  return fmt::format("{} is {} here but {} on rank 0", ours->front(), *our_trait, *their_trait);
}

}  // namespace

void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info) {
  if (communicator.size() == 1) return;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, size_t>> waiting;
  for (const at::Tensor& tensor : tensors) {
    for (at::Tensor& part : dense_parts_of(tensor)) {
      auto& [batch, bytes] = waiting[part.scalar_type()];
      if (!batch.empty() && bytes + part.nbytes() > kCoalescedBytes) {
        broadcast_as_one(communicator, std::exchange(batch, {}), root, info);
        bytes = 0;
      }
      bytes += part.nbytes();
      batch.push_back(std::move(part));
    }
  }
  for (const auto& [dtype, rest] : waiting) broadcast_as_one(communicator, rest.first, root, info);
}

std::vector<uint64_t> checksums(const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return {};
  // Each piece becomes the sum of its words times random 64-bit factors, modulo 2^64. That is exact
  // in any order of addition, and unlike a plain sum it notices changes that cancel.
  at::Tensor factors;
  std::vector<at::Tensor> sums;
  std::vector<int64_t> pieces(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].is_cpu() || tensors[index].numel() == 0) continue;
    if (!factors.defined()) {
      const auto pinned = at::dtype(at::kLong).pinned_memory(true);
      factors = at::empty({kWordsAtOnce}, pinned)
                    .random_(INT64_MIN, {}, at::detail::createCPUGenerator(0))
                    .to(tensors[index].device(), /*non_blocking=*/true);
    }
    for (const at::Tensor& words : words_of(tensors[index]).split(kWordsAtOnce)) {
      sums.push_back((words * factors.narrow(0, 0, words.numel())).sum());
      ++pieces[index];
    }
  }
  const auto on_host = (sums.empty() ? at::empty({0}) : at::stack(sums).cpu()).split(pieces);
  std::vector<uint64_t> result;
  for (size_t index = 0; index < tensors.size(); ++index) {
    result.push_back(checksum_on_host(tensors[index].is_cpu() ? tensors[index] : on_host[index]));
  }
  return result;
}

Description describe_tensor(std::string title, const at::Tensor& tensor) {
  return {std::move(title), fmt::format("{}", tensor.sizes()), c10::toString(tensor.scalar_type()),
          tensor.requires_grad() ? "trainable" : "frozen",
          tensor.layout() == at::kStrided
              ? fmt::format("laid out with strides {}", tensor.strides())
              : fmt::format("{} with {} stored values", c10::str(tensor.layout()),
                            dense_parts_of(tensor).back().numel())};
}

void require_same(Communicator& communicator, const Call& call, const std::vector<Description>& own,
                  std::string_view advice) {
  const auto all = communicator.gather(call, communicator.rank() == 0 ? wire::pack(own) : "");
  communicator.together([&] {
    const auto [first] = wire::read<std::vector<Description>>(all[0]);
    if (own == first) return;
    throw std::invalid_argument(fmt::format("{}. {}", first_difference(own, first), advice));
  });
}

}  // namespace lockstep::detail
