#include "buffers.h"

#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/tensors/across_ranks.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/io/file.h>

namespace lockstep::detail {
namespace {

at::Tensor flatten_all(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> flat;
  for (const at::Tensor& tensor : tensors)
    flat.push_back(tensor.dim() == 1 ? tensor : tensor.reshape(-1));
  return at::cat(flat);
}

// For each of some tensors of one dtype: whether it differs from its part of `before`, by more than
// rounding.
at::Tensor which_differ(const std::vector<at::Tensor>& tensors, const at::Tensor& before) {
  const at::Tensor now = flatten_all(tensors);
  if (now.is_cpu() && now.equal(before)) return at::zeros({std::ssize(tensors)}, at::kBool);
  const auto largest_of_each = [&](const at::Tensor& flat) {
    return at::stack(at::_foreach_norm(at::unflatten_dense_tensors(flat, tensors), INFINITY));
  };
  if (!now.is_floating_point()) return largest_of_each(now.ne(before).to(at::kFloat)).ne(0);
  // A mask may hold infinities on purpose.
  const at::Tensor finite = now.nan_to_num(0, 0, 0);
  const double rounding = now.itemsize() > 2 ? 1e-5 : 1e-2;
  return largest_of_each(finite - before.nan_to_num(0, 0, 0)) > rounding * largest_of_each(finite);
}

}  // namespace

Buffers::Buffers(Communicator& communicator, const ModelView& model, Site site)
    : communicator_(communicator), site_(site), modules_(model.layers()) {
  for (const auto& entry : std::span(modules_).subspan(1))
    kept_alive_.push_back(entry.layer->keep_alive());
  for (const auto& entry : modules_) is_norm_.push_back(entry.layer->is_batch_norm());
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

uint64_t Buffers::hash_of_marks() const {
  std::string marks;
  for (const auto& [module, name, tensor] : buffers_) {
    if (!is_norm_[module]) wire::put(marks, WriteMark(tensor));
  }
  return io::checksum(marks);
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

void Buffers::broadcast_and_check(int root, bool same_shapes, bool is_idle, LateChecks& checks) {
  struct OfOneDtype {
    std::vector<std::string> names;
    std::vector<at::Tensor> tensors;
    at::Tensor before;
  };
  std::map<at::ScalarType, OfOneDtype> checked;
  for (const auto& [module, name, tensor] : buffers_) {
    if (is_norm_[module] || communicator_.size() == 1) continue;
    const at::Tensor values = as_real(dense_parts_of(tensor).back());
    if (values.numel() == 0) continue;
    checked[values.scalar_type()].names.push_back(modules_[module].name_of(name));
    checked[values.scalar_type()].tensors.push_back(values);
  }
  for (auto& [dtype, some] : checked) some.before = flatten_all(some.tensors);
  broadcast(root, same_shapes);
  for (const auto& [dtype, some] : checked) {
    const auto judge = [names = some.names,
                        root](const auto& by_rank) -> std::optional<std::string> {
      for (size_t rank = 0; rank < by_rank.size(); ++rank) {
        const std::span differs(by_rank[rank].template data_ptr<bool>(), by_rank[rank].numel());
        const auto first = std::ranges::find(differs, true);
        if (first == differs.end()) continue;
        return fmt::format(
            "buffer \"{}\" has changed differently on rank {} than on rank {}. Update it from all "
            "ranks' rows, with gather_with_gradient or sum_with_gradient. Or set "
            "broadcast_buffers: to false if each rank should keep its own, or to true if one "
            "rank's should overwrite the others'.",
            names[first - differs.begin()], rank, root);
      }
      return {};
    };
    const bool is_excused = is_idle || communicator_.rank() == root;
    checks.add(fmt::format("buffers {}", comparisons_++),
               is_excused ? at::empty({0}, at::kBool) : which_differ(some.tensors, some.before),
               judge);
  }
  if (!checked.empty()) checks.review(site_);
}

Buffers::Groups Buffers::read_groups() {
  Groups groups;
  for (const auto& [module, name, tensor] : buffers_) {
    if (tensor.layout() != at::kStrided || tensor.device() != communicator_.device()) continue;
    Group& group = groups[tensor.scalar_type()];
    const at::Tensor& part = group.tensors.emplace_back(dense_parts_of(tensor)[0]);
    group.places.insert(group.places.end(), {module, part.numel()});
  }
  for (auto& [dtype, group] : groups) group.values = flatten_all(group.tensors);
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
