#include "archive.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/contents.h>
#include <lockstep/core/health.h>

namespace lockstep {
namespace {

using detail::Contents;
using detail::Part;
using Pieces = std::vector<Contents::Piece>;

[[noreturn]] void refuse(const std::string& fault) {
  throw std::invalid_argument(fault +
                              " Resume with the model and the state that wrote it, or use "
                              "another folder to start afresh.");
}

const Pieces& find(const Contents& contents, const std::string& key) {
  const auto found = contents.pieces.find(key);
  if (found == contents.pieces.end()) refuse(fmt::format("the checkpoint has no \"{}\".", key));
  return found->second;
}

std::vector<int64_t> sizes_of(const Pieces& pieces) {
  return pieces[0].place.begin ? pieces[0].place.sizes : pieces[0].stored.shape;
}

// Fills a flat tensor with the elements from `begin` on, from whichever pieces hold them.
void read_run(const Pieces& pieces, int64_t begin, const at::Tensor& run) {
  for (const auto& [stored, place] : pieces) {
    const int64_t start = place.begin.value_or(0);
    const int64_t first = std::max(begin, start);
    const int64_t count = std::min(begin + run.numel(), start + stored.numel()) - first;
    if (count > 0)
      run.narrow(0, first - begin, count).copy_(stored.read_range(first - start, count));
  }
}

at::Tensor read_whole(const Pieces& pieces) {
  const auto& [stored, place] = pieces[0];
  if (!place.begin) return stored.read();
  const at::Tensor memory = at::empty({c10::multiply_integers(place.sizes)}, stored.dtype);
  read_run(pieces, 0, memory);
  return memory.as_strided(place.sizes, place.strides);
}

}  // namespace

bool Archive::loading() const { return contents_->loading; }

bool Archive::has(const std::string& name) const {
  const std::string key = prefix_ + name;
  const auto inner = contents_->pieces.lower_bound(key + "/");
  return contents_->pieces.contains(key) ||
         (inner != contents_->pieces.end() && inner->first.starts_with(key + "/"));
}

Archive Archive::within(const std::string& name) const {
  Archive inner = *this;
  inner.prefix_ += name + "/";
  return inner;
}

Archive Archive::of_this_rank() const {
  Archive own = within(fmt::format("rank {}", contents_->rank));
  own.per_rank_ = true;
  return own;
}

Archive Archive::of_parameter(const at::Tensor& parameter) const {
  const auto found = contents_->parameter_keys.find(parameter.unsafeGetTensorImpl());
  if (found != contents_->parameter_keys.end()) return within(found->second);
  throw std::invalid_argument(fmt::format(
      "\"{}\" has state for a parameter of shape {} that has no name in the checkpoint. "
      "Track its model first.",
      prefix_.substr(0, prefix_.size() - 1), parameter.sizes()));
}

void Archive::part(const std::string& name, const Part& part) {
  const at::NoGradGuard no_grad;
  const std::string key = prefix_ + name;
  if (!loading()) {
    if (!part.begin && !per_rank_ && contents_->rank != 0) return;
    const at::Tensor copy = at::empty(part.values.sizes(), part.values.scalar_type());
    if (contents_->snapshot.emplace(key, part.with(copy.copy_(part.values))).second) return;
    throw std::invalid_argument(fmt::format("\"{}\" is in the checkpoint twice. Rename one.", key));
  }
  const Pieces& pieces = find(*contents_, key);
  const std::vector<int64_t> sizes = part.begin ? part.sizes : part.values.sizes().vec();
  if (sizes != sizes_of(pieces)) {
    refuse(
        fmt::format("\"{}\" is {} here but {} in the checkpoint.", key, sizes, sizes_of(pieces)));
  }
  if (part.begin && pieces[0].place.begin && pieces[0].place.strides == part.strides) {
    read_run(pieces, *part.begin, part.values);
  } else if (part.values.numel() > 0) {
    part.copy_from(read_whole(pieces));
  }
}

at::Tensor Archive::elements(const std::string& name, void* data, int64_t count,
                             at::ScalarType dtype) {
  if (loading()) return read_whole(find(*contents_, prefix_ + name)).to(dtype);
  const at::Tensor values = at::from_blob(data, {count}, dtype);
  part(name, {values});
  return values;
}

void Archive::transfer(const std::string& name, at::Tensor& tensor) {
  if (loading() && !has(name) && !tensor.defined()) return;
  if (loading()) {
    const Pieces& pieces = find(*contents_, prefix_ + name);
    // A history or a replay buffer may have grown. A weight may not.
    if (!tensor.defined() || (!tensor.requires_grad() && tensor.sizes() != sizes_of(pieces))) {
      const c10::Device saved_from =
          contents_->on_gpu.contains(prefix_ + name) ? contents_->device : c10::kCPU;
      tensor = read_whole(pieces).to(tensor.defined() ? tensor.device() : saved_from);
      return;
    }
  }
  if (!tensor.defined()) return;
  if (!loading()) {
    detail::review_gradient_of(tensor);
    if (tensor.is_cuda()) contents_->on_gpu.insert(prefix_ + name);
  }
  contents_->parameter_keys.emplace(tensor.unsafeGetTensorImpl(), prefix_ + name);
  part(name, detail::part_of(tensor));
}

void Archive::transfer(const std::string& name, torch::nn::Module& model) {
  Archive inner = within(name);
  std::set<std::string> keys;
  for (const auto& [member, tensor] : nn::detail::state_of(model)) {
    const std::string key = inner.prefix_ + member;
    if (!contents_->parameter_keys.emplace(tensor.unsafeGetTensorImpl(), key).second) continue;
    if (!loading()) detail::review_gradient_of(tensor);
    inner.part(member, detail::part_of(tensor));
    keys.insert(key);
  }
  for (const auto& [key, pieces] : contents_->pieces) {
    if (!key.starts_with(inner.prefix_) || keys.contains(key)) continue;
    refuse(fmt::format("the checkpoint has \"{}\", which this model lacks.", key));
  }
}

}  // namespace lockstep
