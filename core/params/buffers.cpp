#include "buffers.h"

#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/tensors/across_ranks.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/io/file.h>

namespace lockstep::detail {

Buffers::Buffers(Communicator& communicator, const ModelView& model, Site site)
    : communicator_(communicator), site_(site), modules_(model.layers()) {
  for (const auto& entry : std::span(modules_).subspan(1))
    kept_alive_.push_back(entry.layer->keep_alive());
}

uint64_t Buffers::refresh() {
  buffers_.clear();
  std::string shapes;
  for (int64_t module = 0; module < std::ssize(modules_); ++module) {
    modules_[module].layer->refresh_buffers();
    for (const auto& [name, tensor] : modules_[module].layer->buffers()) {
      buffers_.push_back({module, name, tensor});
      for (const at::Tensor& part : dense_parts_of(tensor)) {
        wire::put(shapes, part.scalar_type());
        wire::put(shapes, part.sizes());
      }
    }
  }
  return io::checksum(shapes);
}

void Buffers::broadcast(int root, bool same_shapes) {
  std::vector<at::Tensor> tensors;
  std::vector<Description> descriptions;
  for (const auto& [module, name, tensor] : buffers_) {
    tensors.push_back(tensor);
    if (same_shapes) continue;
    descriptions.push_back(
        describe_tensor(fmt::format("buffer \"{}\"", modules_[module].name_of(name)), tensor));
  }
  if (!same_shapes) {
    require_same(communicator_, {.operation = "comparing the buffers", .site = site_}, descriptions,
                 "If each rank should keep its own buffers, set broadcast_buffers = false.");
  }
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
