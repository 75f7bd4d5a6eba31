#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/devices.h>
#include <lockstep/core/model_view.h>

namespace lockstep {
namespace {

using detail::Layer;
using detail::NamedTensors;
using Entries = std::vector<ModelView::Entry>;

void add_layers(Entries& all, const ModelView::Entry& entry, bool enters_blocks) {
  all.push_back(entry);
  if (!enters_blocks && entry.layer->block() != nullptr) return;
  for (const auto& [name, child] : entry.layer->children())
    add_layers(all, {entry.name_of(name), child}, enters_blocks);
}

void add_tensors(NamedTensors& all, const Entries& layers, NamedTensors (Layer::*own)() const) {
  for (const ModelView::Entry& entry : layers) {
    for (auto& [name, tensor] : (*entry.layer.*own)())
      all.emplace_back(entry.name_of(name), std::move(tensor));
  }
}

}  // namespace

at::Tensor Layer::find(std::string_view name) const {
  for (const NamedTensors& tensors : {buffers(), parameters()}) {
    const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
    if (found != tensors.end()) return found->second;
  }
  return {};
}

Entries ModelView::layers() const {
  Entries all;
  add_layers(all, {"", root_}, /*enters_blocks=*/true);
  return all;
}

Entries ModelView::blocks() const {
  Entries all;
  add_layers(all, {"", root_}, /*enters_blocks=*/false);
  // A block that is registered twice is listed once.
  std::set<const nn::Block*> seen{nullptr};
  std::erase_if(all, [&](const Entry& entry) { return !seen.insert(entry.layer->block()).second; });
  return all;
}

NamedTensors ModelView::parameters() const {
  NamedTensors all;
  add_tensors(all, layers(), &Layer::parameters);
  return all;
}

NamedTensors ModelView::buffers() const {
  NamedTensors all;
  add_tensors(all, layers(), &Layer::buffers);
  return all;
}

NamedTensors ModelView::state_dict() const {
  const Entries entries = layers();
  for (const Entry& entry : entries) entry.layer->refresh_buffers();
  NamedTensors all;
  for (const auto own : {&Layer::parameters, &Layer::buffers}) add_tensors(all, entries, own);
  return all;
}

void detail::audit_devices(c10::Device device, const ModelView& model, const NamedTensors& inputs) {
  constexpr size_t kMostNamed = 5;
  std::vector<std::string> strays;
  const auto check = [&](const NamedTensors& tensors, const char* title) {
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.defined() || tensor.device() == device) continue;
      strays.push_back(fmt::format(fmt::runtime(title), name) + " is on " + tensor.device().str());
    }
  };
  check(model.parameters(), "parameter \"{}\"");
  check(model.buffers(), "buffer \"{}\"");
  const bool model_strays = !strays.empty();
  check(inputs, "{}");
  if (strays.empty()) return;
  if (strays.size() > kMostNamed + 1) {
    strays[kMostNamed] = fmt::format("and {} more are elsewhere", strays.size() - kMostNamed);
    strays.resize(kMostNamed + 1);
  }
  throw std::invalid_argument(fmt::format(
      "{}, but this rank's device is {}. {}", fmt::join(strays, ", "), device.str(),
      model_strays ? "Call model->to(group.device())." : "Move it with group.to_device(batch)."));
}

}  // namespace lockstep
