#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/archive.h>
#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/checkpoint/contents.h>

namespace lockstep {
namespace {

using detail::Contents;
using detail::TensorShard;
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

// A complex tensor counts as pairs of reals.
std::vector<int64_t> sizes_of(const Pieces& pieces) {
  const auto& [stored, place] = pieces[0];
  std::vector<int64_t> sizes = place.begin ? place.sizes : stored.shape;
  if (at::isComplexType(stored.dtype)) sizes.push_back(2);
  return sizes;
}

std::vector<int64_t> sizes_of(const TensorShard& shard) {
  return shard.begin ? shard.sizes : detail::as_real(shard.values).sizes().vec();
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

void Archive::shard(const std::string& name, const TensorShard& shard) {
  const detail::PlainOperators plain;
  const std::string key = prefix_ + name;
  if (!loading()) {
    if (shard.is_whole() && !per_rank_ && contents_->rank != 0) return;
    // Of the complex dtypes, safetensors has only this one.
    const at::Tensor values = shard.values.scalar_type() == at::kComplexFloat
                                  ? shard.values
                                  : detail::as_real(shard.values);
    std::optional<int64_t>& room = contents_->room;
    if (room) *room -= static_cast<int64_t>(values.nbytes());
    if (room && *room < 0) throw Contents::TooLarge{};
    const auto options = at::dtype(values.scalar_type()).device(room ? values.device() : c10::kCPU);
    const at::Tensor copy = at::empty(values.sizes(), options).copy_(values);
    if (contents_->snapshot.emplace(key, shard.with(copy)).second) return;
    throw std::invalid_argument(fmt::format("\"{}\" is in the checkpoint twice. Rename one.", key));
  }
  const Pieces& pieces = find(*contents_, key);
  if (sizes_of(shard) != sizes_of(pieces)) {
    refuse(fmt::format("\"{}\" is {} here but {} in the checkpoint.", key, sizes_of(shard),
                       sizes_of(pieces)));
  }
  if (shard.begin && pieces[0].place.begin && pieces[0].place.strides == shard.strides) {
    read_run(pieces, *shard.begin, shard.values);
  } else if (shard.values.numel() > 0) {
    shard.copy_from(read_whole(pieces));
  }
}

at::Tensor Archive::elements(const std::string& name, void* data, int64_t count,
                             at::ScalarType dtype) {
  if (loading()) return read_whole(find(*contents_, prefix_ + name)).to(dtype);
  const at::Tensor values = at::from_blob(data, {count}, dtype);
  shard(name, {values});
  return values;
}

void Archive::name_parameter(const std::string& name, const at::Tensor& tensor) {
  contents_->parameter_keys.emplace(tensor.unsafeGetTensorImpl(), prefix_ + name);
  contents_->parameters.emplace(prefix_ + name, tensor);
  if (!per_rank_) contents_->replicas.add(tensor);
}

void Archive::transfer(const std::string& name, at::Tensor& tensor) {
  if (loading() && !has(name) && !tensor.defined()) return;
  if (loading()) {
    const Pieces& pieces = find(*contents_, prefix_ + name);
    // A history or a replay buffer may have grown. A weight may not.
    if (!tensor.defined() ||
        (!tensor.requires_grad() && sizes_of(detail::shard_of(tensor)) != sizes_of(pieces))) {
      const c10::Device saved_from =
          contents_->on_gpu.contains(prefix_ + name) ? contents_->device : c10::kCPU;
      tensor = read_whole(pieces).to(tensor.defined() ? tensor.device() : saved_from);
      return;
    }
  }
  if (!tensor.defined()) return;
  if (!loading() && tensor.is_cuda()) contents_->on_gpu.insert(prefix_ + name);
  name_parameter(name, tensor);
  shard(name, detail::shard_of(tensor));
}

// A buffer may have grown, or may have stopped being an expanded one. So unless it is dense and has
// the stored shape, it gets new memory.
void Archive::buffer(const std::string& name, const at::Tensor& tensor) {
  const detail::PlainOperators plain;
  if (tensor.layout() != at::kStrided) {
    Archive inner = within(name);
    const at::Tensor coordinates = tensor.to_sparse().coalesce();
    at::Tensor indices = coordinates.indices().clone();
    at::Tensor values = coordinates.values().clone();
    std::vector<int64_t> sizes = tensor.sizes().vec();
    inner.field("indices", indices);
    inner.field("values", values);
    inner.field("shape", sizes);
    if (!loading()) return;
    at::_validate_sparse_coo_tensor_args(indices, values, sizes);
    tensor.set_data(
        at::sparse_coo_tensor(indices, values, sizes).coalesce().to_sparse(tensor.layout()));
    return;
  }
  if (loading()) {
    const Pieces& pieces = find(*contents_, prefix_ + name);
    const bool expanded = detail::collapse_like(tensor, tensor).numel() != tensor.numel();
    if (sizes_of(TensorShard{tensor}) != sizes_of(pieces) || expanded) {
      const at::Tensor stored = read_whole(pieces);
      const bool as_pairs = tensor.is_complex() && !stored.is_complex();
      const at::Tensor values = (as_pairs ? at::view_as_complex(stored) : stored)
                                    .to(tensor.device(), tensor.scalar_type());
      if (!values.equal(tensor)) tensor.set_data(values);
      return;
    }
  }
  shard(name, {tensor.variable_data()});
}

void Archive::transfer(const std::string& name, const ModelView& model) {
  for (const auto& entry : model.layers()) entry.layer->refresh_buffers();
  Archive inner = within(name);
  std::set<std::string> members;
  const auto is_new = [&](const std::string& member, const at::Tensor& tensor) {
    if (contents_->parameter_keys.contains(tensor.unsafeGetTensorImpl())) return false;
    inner.name_parameter(member, tensor);
    return members.insert(member).second;
  };
  bool buffers_per_rank = false;
  for (const auto& [member, tensor] : model.parameters()) {
    const detail::Parameter* const attached = detail::find_parameter(tensor);
    buffers_per_rank |= attached != nullptr && !attached->replica.shares_buffers();
    if (is_new(member, tensor)) inner.shard(member, detail::shard_of(tensor));
  }

  // Rank 0's buffers have the model's keys, which any job can load. The other ranks' own follow the
  // same keys under "rank N/".
  Archive own = Archive(*contents_).of_this_rank();
  own.prefix_ += inner.prefix_;
  for (const auto& [member, tensor] : model.buffers()) {
    if (!is_new(member, tensor)) continue;
    const bool has_own =
        buffers_per_rank && !per_rank_ && contents_->rank != 0 && (!loading() || own.has(member));
    (has_own ? own : inner).buffer(member, tensor);
  }

  for (const auto& [key, pieces] : contents_->pieces) {
    if (!key.starts_with(inner.prefix_)) continue;
    const std::string member = key.substr(inner.prefix_.size());
    if (members.contains(member) || members.contains(member.substr(0, member.rfind('/')))) continue;
    refuse(fmt::format("the checkpoint has \"{}\", which this model lacks.", key));
  }
}

}  // namespace lockstep
