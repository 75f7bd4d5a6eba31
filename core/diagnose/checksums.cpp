#include "checksums.h"

#include <ATen/CPUGeneratorImpl.h>

#include <lockstep/io/file.h>

namespace lockstep::detail {
namespace {

// Bounds the temporary memory, at 16 bytes a word.
constexpr int64_t kWordsAtOnce = int64_t{1} << 20;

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

}  // namespace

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

}  // namespace lockstep::detail
