#include "buffers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/params/broadcast.h>
#include <lockstep/core/params/storage.h>
#include <lockstep/io/file.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {

Buffers::Buffers(Communicator& communicator, const torch::nn::Module& model, Site site)
    : communicator_(communicator), site_(site), kept_alive_(model.modules(/*include_self=*/false)) {
  for (auto& [prefix, module] : nn::detail::modules_of(model)) {
    modules_.emplace_back(std::move(prefix), module);
    if (const auto* const script = module->as<nn::ScriptModule>()) scripts_.push_back(script);
  }
}

uint64_t Buffers::refresh() {
  for (const nn::ScriptModuleImpl* script : scripts_) script->refresh_buffers();
  buffers_.clear();
  std::string shapes;
  for (int64_t module = 0; module < std::ssize(modules_); ++module) {
    for (const auto& item : modules_[module].second->named_buffers(/*recurse=*/false)) {
      buffers_.push_back({module, item.key(), item.value()});
      for (const at::Tensor& part : dense_parts_of(item.value())) {
        wire::put(shapes, part.scalar_type());
        wire::put(shapes, part.sizes());
      }
    }
  }
  return io::checksum(shapes);
}

void Buffers::refuse_different_shapes() {
  std::vector<std::string> own;
  for (const auto& [module, name, tensor] : buffers_) {
    own.push_back(fmt::format("buffer \"{}{}\" of {} {}", modules_[module].first, name,
                              c10::toString(tensor.scalar_type()), tensor.sizes()));
    if (const at::Tensor stored = dense_parts_of(tensor).back(); stored.numel() != tensor.numel()) {
      own.back() += fmt::format(" with {} stored values", stored.numel());
    }
  }
  const auto all =
      communicator_.gather({.operation = "comparing the buffers", .site = site_}, wire::pack(own));
  const auto other = std::ranges::find_if(all, [&](auto& theirs) { return theirs != all[0]; });
  std::array<std::vector<std::string>, 2> lists;
  wire::unpack(all[0], lists[0]);
  wire::unpack(other == all.end() ? all[0] : *other, lists[1]);
  for (auto& list : lists) list.emplace_back("no further buffer");
  const auto [first, second] =
      std::mismatch(lists[0].begin(), lists[0].end() - 1, lists[1].begin());
  communicator_.throw_everywhere<std::invalid_argument>(
      fmt::format("rank 0 has {}, but rank {} has {}. If each rank should keep its own buffers, "
                  "set broadcast_buffers = false.",
                  *first, other - all.begin(), *second));
}

void Buffers::broadcast(int root, bool same_shapes) {
  if (!same_shapes) refuse_different_shapes();
  std::vector<at::Tensor> tensors;
  tensors.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) tensors.push_back(buffer.tensor);
  broadcast_tensors(communicator_, tensors, root, {.label = "the buffers", .site = site_});
}

Buffers::Groups Buffers::read_groups() {
  Groups groups;
  for (const auto& [module, name, tensor] : buffers_) {
    if (tensor.layout() != at::kStrided || tensor.device() != communicator_.device()) continue;
    Group& group = groups[tensor.scalar_type()];
    const at::Tensor& part = group.tensors.emplace_back(dense_parts_of(tensor)[0]);
    group.places.insert(group.places.end(), {module, part.numel()});
  }
  for (auto& [dtype, group] : groups) {
    std::vector<at::Tensor> flat;
    flat.reserve(group.tensors.size());
    for (const at::Tensor& tensor : group.tensors) {
      flat.push_back(tensor.dim() == 1 ? tensor : tensor.reshape(-1));
    }
    group.values = at::cat(flat);
  }
  return groups;
}

void Buffers::remember() {
  refresh();
  remembered_ = read_groups();
}

bool Buffers::go_back_to(const Groups& earlier) {
  remember();
  const auto alike = [](const auto& one, const auto& other) {
    return one.first == other.first && one.second.places == other.second.places;
  };
  if (!std::ranges::equal(remembered_, earlier, alike)) return false;
  for (auto& [dtype, now] : remembered_) now.write(earlier.at(dtype).values);
  return true;
}

void Buffers::Group::write(const at::Tensor& new_values) {
  values = new_values;
  at::_foreach_copy_(tensors, at::unflatten_dense_tensors(values, tensors));
}

void Buffers::undo_non_finite(const at::Tensor& skipped) {
  const Groups before = std::exchange(remembered_, read_groups());
  if (remembered_.empty() || (skipped.is_cpu() && skipped.item<float>() == 0)) return;

  std::vector<std::pair<Group*, const Group*>> pairs;
  const at::Tensor spoiled = skipped.new_zeros({std::ssize(modules_)});
  for (auto& [dtype, now] : remembered_) {
    const auto found = before.find(dtype);
    if (found == before.end() || found->second.places != now.places) continue;
    const Group& earlier = found->second;
    pairs.emplace_back(&now, &earlier);
    now.owners = earlier.owners;
    if (!now.owners.defined()) {
      const at::Tensor places = at::tensor(now.places).view({-1, 2});
      now.owners =
          places.select(1, 0).repeat_interleave(places.select(1, 1)).to(skipped.device(), at::kInt);
    }
    if (!at::isFloatingType(dtype) && !at::isComplexType(dtype)) continue;
    // A mask may hold infinities on purpose, so only a change counts.
    const at::Tensor turned = now.values.isfinite().lt(earlier.values.isfinite());
    spoiled.index_add_(0, now.owners, turned * skipped);
  }
  const at::Tensor goes_back = spoiled.ne(0);
  for (const auto& [now, earlier] : pairs) {
    now->write(at::where(goes_back.index_select(0, now->owners), earlier->values, now->values));
  }
}

}  // namespace lockstep::detail
