#include "parameter.h"

#include <ATen/ExpandUtils.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/replica.h>

namespace lockstep::detail {

Parameter::Parameter(Replica& replica, std::string name, at::Tensor tensor)
    : replica(replica),
      index(replica.parameters.size()),
      name(std::move(name)),
      tensor(std::move(tensor)),
      dtype(this->tensor.scalar_type()),
      device(replica.group.device()),
      sizes(this->tensor.sizes().vec()) {
  if (find_parameter(this->tensor) != nullptr) {
    throw std::invalid_argument(fmt::format(
        "parameter \"{}\" belongs to another DistributedDataParallel. End that one first, or "
        "attach one to a module that holds both models.",
        this->name));
  }
  if (this->tensor.layout() != at::kStrided) {
    throw std::invalid_argument(fmt::format(
        "parameter \"{}\" is sparse. Make it dense, or register it as a buffer.", this->name));
  }
  strides = this->tensor.is_non_overlapping_and_dense()
                ? this->tensor.strides().vec()
                : at::infer_dense_strides(sizes, this->tensor.strides());
}

int64_t Parameter::elements() const {
  return c10::multiply_integers(sizes) * (at::isComplexType(dtype) ? 2 : 1);
}

bool Parameter::unchanged() const {
  return tensor.scalar_type() == dtype && tensor.sizes() == at::IntArrayRef(sizes) &&
         tensor.device() == device;
}

void Parameter::check_unchanged() const {
  if (unchanged()) return;
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" was {} {} on {} when DistributedDataParallel was attached, and is now {} "
      "{} on {}. Cast, move and load the model first, or attach a new one.",
      name, c10::toString(dtype), sizes, device.str(), c10::toString(tensor.scalar_type()),
      tensor.sizes(), tensor.device().str()));
}

bool Parameter::is_laid_out(const at::Tensor& other) const {
  if (other.layout() != at::kStrided || other.scalar_type() != dtype ||
      other.sizes() != at::IntArrayRef(sizes) || other.is_conj() || other.is_neg()) {
    return false;
  }
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && other.strides()[dim] != strides[dim]) return false;
  }
  return true;
}

at::Tensor Parameter::flattened(const at::Tensor& other) const {
  if (is_laid_out(other)) return memory_of(other);
  return memory_of(
      at::empty_strided(sizes, strides, tensor.options()).copy_(other.detach().to_dense()));
}

at::Tensor Parameter::on(const c10::Storage& storage) const {
  return tensor_on(storage, dtype, sizes, strides);
}

at::Tensor Parameter::shaped(const at::Tensor& flat) const {
  return tensor_on(flat.storage(), dtype, sizes, strides,
                   flat.storage_offset() / (at::isComplexType(dtype) ? 2 : 1));
}

at::Tensor Parameter::unavailable(std::string message) const {
  // It claims its full size, or LibTorch would refuse a view of it with an error of its own.
  const c10::Storage storage(c10::Storage::use_byte_size_t(),
                             c10::multiply_integers(sizes) * at::elementSize(dtype),
                             c10::DataPtr(nullptr, device));
  revoke(storage, std::move(message));
  return on(storage);
}

at::Tensor Parameter::part_of(const at::Tensor& whole_buffer) const {
  return tensor_on(whole_buffer.storage(), whole_buffer.scalar_type(), {elements()}, {1},
                   whole_buffer.storage_offset() + offset);
}

at::Tensor Parameter::own_part_of(const at::Tensor& own_buffer) const {
  const auto within_slice = [&](int64_t position) {
    return std::clamp<int64_t>(position - bucket->own_begin(), 0, own_buffer.numel());
  };
  const int64_t begin = within_slice(offset);
  return tensor_on(own_buffer.storage(), own_buffer.scalar_type(),
                   {within_slice(offset + elements()) - begin}, {1},
                   own_buffer.storage_offset() + begin);
}

TensorShard Parameter::shard(const at::Tensor& own_values) const {
  TensorShard result{own_values, std::clamp<int64_t>(bucket->own_begin() - offset, 0, elements()),
                     sizes, strides};
  if (at::isComplexType(dtype)) {
    for (int64_t& stride : result.strides) stride *= 2;
    result.sizes.push_back(2);
    result.strides.push_back(1);
  }
  return result;
}

namespace {

bool share_memory(const at::Tensor& one, const at::Tensor& other) {
  const auto bytes_of = [](const at::Tensor& tensor) {
    const size_t size = tensor.itemsize();
    return std::pair(tensor.storage_offset() * size,
                     at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), size,
                                                      tensor.storage_offset()));
  };
  const auto [begin, end] = bytes_of(one);
  const auto [other_begin, other_end] = bytes_of(other);
  return begin < other_end && other_begin < end;
}

}  // namespace

std::vector<std::vector<Parameter*>> split_overlapping(std::vector<Parameter*> parameters) {
  std::vector<std::vector<Parameter*>> lists;
  while (!parameters.empty()) {
    std::vector<Parameter*> rest;
    std::multimap<const void*, const at::Tensor*> by_storage;
    auto& list = lists.emplace_back();
    for (Parameter* parameter : parameters) {
      const c10::Storage& storage = parameter->tensor.storage();
      bool overlaps = false;
      if (storage.use_count() > 1) {
        const auto [first, last] = by_storage.equal_range(storage.unsafeGetStorageImpl());
        overlaps = std::any_of(first, last, [&](const auto& earlier) {
          return share_memory(*earlier.second, parameter->tensor);
        });
        by_storage.emplace(storage.unsafeGetStorageImpl(), &parameter->tensor);
      }
      (overlaps ? rest : list).push_back(parameter);
    }
    parameters = std::move(rest);
  }
  return lists;
}

void refuse_overlap(std::vector<Parameter*> parameters) {
  const auto lists = split_overlapping(std::move(parameters));
  if (lists.size() < 2) return;
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" shares its memory with another one, which cannot work when they are "
      "sharded. To tie them, pass the same tensor to register_parameter under both names.",
      lists[1].front()->name));
}

}  // namespace lockstep::detail
