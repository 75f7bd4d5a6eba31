#include "process_group.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/reduce.h>

namespace lockstep {
namespace {

using detail::Collective;
using detail::Communicator;
using detail::PendingWork;
using Kind = Collective::Kind;

void refuse_lost_gradient(const at::Tensor& input, Site site) {
  if (!at::GradMode::is_enabled() || !input.defined() || !input.requires_grad()) return;
  throw std::invalid_argument(
      fmt::format("the {} got a tensor that requires a gradient, and none flows back through it. "
                  "For a loss, use lockstep::gather_with_gradient. Otherwise detach the tensor.",
                  detail::describe({.operation = "collective", .site = site})));
}

// Autograd does not see that the tensor is overwritten. That does no harm if backward never gets to
// it, as when a loss is summed for the log.
void refuse_backward_through(const at::Tensor& output, Site site) {
  if (!output.requires_grad() || output.is_leaf()) return;
  output.register_hook([site](const at::Tensor&) {
    throw std::invalid_argument(
        fmt::format("backward has reached a tensor that the {} has overwritten. For a loss, use "
                    "lockstep::sum_with_gradient. Otherwise pass it tensor.detach().clone().",
                    detail::describe({.operation = "collective", .site = site})));
  });
}

// Transports take contiguous tensors, so any other goes through a copy.
PendingWork post(Communicator& communicator, Collective collective, Site site) {
  for (const at::Tensor* tensor : {&collective.input, &collective.output}) {
    if (tensor->defined() && tensor->layout() == at::kStrided) continue;
    throw std::invalid_argument(fmt::format(
        "the collective at {}:{} needs a defined, dense tensor.", site.file, site.line));
  }
  if (!collective.input.is_same(collective.output)) refuse_lost_gradient(collective.input, site);
  refuse_backward_through(collective.output, site);
  if (collective.input.is_contiguous() && collective.output.is_contiguous()) {
    return communicator.post(collective, {.site = site});
  }
  const at::Tensor target = collective.output.tensor_data();
  const bool in_place = collective.input.is_same(collective.output);
  collective.output = target.contiguous();
  collective.input = in_place ? collective.output : collective.input.tensor_data().contiguous();
  PendingWork pending = communicator.post(collective, {.site = site});
  pending.join = [join = std::move(pending.join), target, result = collective.output] {
    if (join) join();
    const c10::InferenceMode mode(target.is_inference());
    target.copy_(result);
  };
  return pending;
}

Work in_background(PendingWork pending) {
  pending.start();
  return Work(std::make_shared<PendingWork>(std::move(pending)));
}

template <class Number>
Number reduce_on_host(Communicator& communicator, Number value, Reduce op,
                      const std::string& operation, Site site) {
  const auto values = communicator.gather(
      {.operation = operation, .site = site, .expects_one_site = true}, wire::pack(value));
  std::vector<const std::byte*> sources;
  sources.reserve(values.size());
  for (const auto& bytes : values) {
    sources.push_back(reinterpret_cast<const std::byte*>(bytes.data()));
  }
  detail::reduce(c10::CppTypeToScalarType<Number>(), op, sources,
                 std::array{reinterpret_cast<std::byte*>(&value)}, sizeof value);
  return value;
}

}  // namespace

void Work::wait() {
  if (pending_) std::exchange(pending_, {})->wait();
}

int ProcessGroup::rank() const { return communicator_->rank(); }
int ProcessGroup::size() const { return communicator_->size(); }
c10::Device ProcessGroup::device() const { return communicator_->device(); }
Backend ProcessGroup::backend() const { return communicator_->backend(); }

uint64_t ProcessGroup::seed_per_rank(uint64_t seed) const {
  // The CPU generator reads only the low 32 bits. Steps of the golden ratio keep those apart, also
  // from the ranks of a job whose seed is one higher.
  seed += 0x9e3779b97f4a7c15U * static_cast<uint64_t>(rank());
  // Unlike torch::manual_seed, this leaves the generators of other GPUs alone.
  for (const c10::Device owner : {c10::Device(c10::kCPU), device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(owner);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
  return seed;
}

void ProcessGroup::bind_thread() const {
  if (device().is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device());
  at::init_num_threads();
}

Scope ProcessGroup::slow_section(std::string what, Site site) const {
  // Nobody waits for a forked child, and the watchdog may have held the lock when it was made.
  if (communicator_->is_inherited()) return nullptr;
  const auto section = communicator_->channel().progress().enter_slow_section(
      detail::describe({.operation = std::move(what), .site = site}));
  return {nullptr, [communicator = communicator_, section](void*) {
            if (communicator->is_inherited()) return;
            communicator->channel().progress().leave_slow_section(section);
          }};
}

void ProcessGroup::all_reduce(const at::Tensor& tensor, Reduce op, Site site) const {
  post(*communicator_, {Kind::all_reduce, tensor, tensor, op}, site).wait();
}

void ProcessGroup::broadcast(const at::Tensor& tensor, int from, Site site) const {
  post(*communicator_, {Kind::broadcast, tensor, tensor, {}, from}, site).wait();
}

void ProcessGroup::reduce_scatter(const at::Tensor& output, const at::Tensor& input, Reduce op,
                                  Site site) const {
  post(*communicator_, {Kind::reduce_scatter, input, output, op}, site).wait();
}

void ProcessGroup::all_gather(const at::Tensor& output, const at::Tensor& input, Site site) const {
  post(*communicator_, {Kind::all_gather, input, output}, site).wait();
}

Work ProcessGroup::all_reduce_async(const at::Tensor& tensor, Reduce op, Site site) const {
  return in_background(post(*communicator_, {Kind::all_reduce, tensor, tensor, op}, site));
}

Work ProcessGroup::broadcast_async(const at::Tensor& tensor, int from, Site site) const {
  return in_background(post(*communicator_, {Kind::broadcast, tensor, tensor, {}, from}, site));
}

Work ProcessGroup::reduce_scatter_async(const at::Tensor& output, const at::Tensor& input,
                                        Reduce op, Site site) const {
  return in_background(post(*communicator_, {Kind::reduce_scatter, input, output, op}, site));
}

Work ProcessGroup::all_gather_async(const at::Tensor& output, const at::Tensor& input,
                                    Site site) const {
  return in_background(post(*communicator_, {Kind::all_gather, input, output}, site));
}

std::vector<at::Tensor> ProcessGroup::all_gather(const at::Tensor& tensor, Site site) const {
  refuse_lost_gradient(tensor, site);
  const at::Tensor rows = at::atleast_1d(tensor.detach());
  const auto lengths =
      communicator_->gather({.operation = c10::str("all_gather of rows of ", rows.sizes().slice(1),
                                                   " ", rows.scalar_type()),
                             .site = site},
                            wire::pack(rows.size(0)));
  std::vector<int64_t> counts(size());
  for (int rank = 0; rank < size(); ++rank) wire::unpack(lengths[rank], counts[rank]);

  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = std::ranges::max(counts);
  shape.insert(shape.begin(), size());
  const at::Tensor padded = rows.new_zeros(shape);
  padded[rank()].narrow(0, 0, rows.size(0)).copy_(rows);
  all_gather(padded, padded[rank()], site);

  std::vector<at::Tensor> parts = padded.unbind();
  for (int rank = 0; rank < size(); ++rank) parts[rank] = parts[rank].narrow(0, 0, counts[rank]);
  return parts;
}

void ProcessGroup::barrier(Site site) const {
  communicator_->gather({.operation = "barrier", .site = site});
}

Work ProcessGroup::barrier_async(Site site) const {
  const detail::Call call{.operation = "barrier", .site = site};
  communicator_->refuse_in_child(call);
  return in_background({.communicator = communicator_,
                        .ticket = communicator_->channel().post(call, {}, [](auto&) {})});
}

bool ProcessGroup::any(bool flag, Site site) const {
  return reduce_on_host<uint8_t>(*communicator_, flag, Reduce::max, "any", site) != 0;
}

bool ProcessGroup::all(bool flag, Site site) const {
  return reduce_on_host<uint8_t>(*communicator_, flag, Reduce::min, "all", site) != 0;
}

std::vector<std::string> ProcessGroup::all_gather(std::string_view bytes, Site site) const {
  return communicator_->gather({.operation = "all_gather of bytes", .site = site}, bytes);
}

int64_t ProcessGroup::reduce_number(int64_t value, Reduce op, Site site) const {
  return reduce_on_host(*communicator_, value, op,
                        fmt::format("reduce({}) of an integer", detail::name(op)), site);
}

double ProcessGroup::reduce_number(double value, Reduce op, Site site) const {
  return reduce_on_host(*communicator_, value, op,
                        fmt::format("reduce({}) of a real number", detail::name(op)), site);
}

void ProcessGroup::on_rank_zero(const std::function<void()>& work, Site site) const {
  const Scope slow = rank() == 0 ? slow_section("on_rank_zero", site) : nullptr;
  together(rank() == 0 ? work : [] {}, site);
}

void ProcessGroup::together(const std::function<void()>& work, Site site) const {
  communicator_->together(work, site);
}

}  // namespace lockstep
