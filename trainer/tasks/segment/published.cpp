#include "published.h"

#include <regex>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/weights.h>
#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/tasks/common/head.h>

namespace lockstep::trainer::segment {
namespace {

using Stored = std::map<std::string, io::StoredTensor>;

bool has_name_with(const io::TensorFile& file, std::string_view part) {
  return std::ranges::any_of(
      file.tensors, [&](const auto& entry) { return entry.first.find(part) != std::string::npos; });
}

std::map<std::string, at::Tensor> tensors_of(const Model& model) {
  std::map<std::string, at::Tensor> all;
  for (const auto& items : {model.module->named_parameters(), model.module->named_buffers()}) {
    for (const auto& item : items) all.emplace(item.key(), item.value());
  }
  return all;
}

// VMamba's tensors under today's names, wherever in the file they lie, and without the classifier.
Stored vmamba_in(const Context& context, io::TensorFile file) {
  if (!context.trains()) {
    context.config().refuse(
        "model.weights",
        fmt::format("{} holds no weights of this segmenter. Train one from it first.",
                    file.path.string()));
  }
  for (const auto& [name, tensor] : file.tensors) {
    const size_t stem = name.find("patch_embed.");
    if (stem == std::string::npos) continue;
    if (stem > 0) file = file.under(name.substr(0, stem));
    break;
  }
  Stored tensors = models::with_vmamba_names(std::move(file)).tensors;
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("classifier."); });
  return tensors;
}

// As in timm, filters for RGB are repeated over more channels, and scaled to keep their response.
void widen_stem(Context& context, io::StoredTensor& stem, int64_t channels) {
  if (stem.shape.size() != 4 || stem.shape[1] != 3 || channels == 3) return;
  const at::Tensor filters =
      stem.read().to(at::kFloat).repeat({1, (channels + 2) / 3, 1, 1}).narrow(1, 0, channels) * 3 /
      channels;
  stem = {at::kFloat, filters.sizes().vec(),
          [flat = filters.flatten()](int64_t first, int64_t count) {
            return flat.narrow(0, first, count);
          }};
  context.note(fmt::format("The first filters are repeated over the {} channels.", channels));
}

// Gives the tensors that `may_be_fresh` their initial values, where the file has none.
std::string add_fresh(const Model& model, Stored& tensors, const std::regex& may_be_fresh) {
  std::set<std::string> modules;
  int count = 0;
  for (const auto& [name, tensor] : tensors_of(model)) {
    std::smatch module;
    if (tensors.contains(name) || !std::regex_search(name, module, may_be_fresh)) continue;
    tensors.emplace(name, initial_value(model, name, tensor));
    modules.insert(module.str());
    ++count;
  }
  return fmt::format("{} stay fresh, in {}.", count, fmt::join(modules, ", "));
}

}  // namespace

io::TensorFile for_vm_unet(Context& context, const Model& model, io::TensorFile file) {
  if (has_name_with(file, "layers_up.")) {
    const bool is_bare = !has_name_with(file, "vmunet.");
    for (auto& [name, tensor] : std::exchange(file.tensors, {})) {
      // The authors' profiler left these counters in their files.
      if (name.ends_with("total_ops") || name.ends_with("total_params")) continue;
      file.tensors.emplace((is_bare ? "vmunet." : "") + name, std::move(tensor));
    }
    return file;
  }

  const Stored classifier = vmamba_in(context, file);
  const auto wanted = tensors_of(model);
  const auto stages =
      std::ranges::count_if(
          wanted,
          [](const auto& entry) { return entry.first.ends_with("downsample.reduction.weight"); }) +
      1;
  const std::regex in_block(R"(layers\.(\d)\.blocks\.(\d+)\.(norm|op)(\..*))");
  const std::regex in_stem(R"(patch_embed\.([02])(\..*))");
  file.tensors.clear();
  std::array<int, 2> filled{};
  int unused = 0;
  for (const auto& [name, tensor] : classifier) {
    std::array<std::string, 2> places{"vmunet." + name};
    if (std::smatch part; std::regex_match(name, part, in_stem)) {
      places[0] =
          fmt::format("vmunet.patch_embed.{}{}", part[1] == "0" ? "proj" : "norm", part.str(2));
    } else if (std::regex_match(name, part, in_block)) {
      const std::string rest =
          fmt::format("blocks.{}.{}{}", part.str(2), part[3] == "norm" ? "ln_1" : "self_attention",
                      part.str(4));
      places = {fmt::format("vmunet.layers.{}.{}", part.str(1), rest),
                fmt::format("vmunet.layers_up.{}.{}", stages - 1 - std::stoi(part[1]), rest)};
    }
    for (size_t side = 0; side < places.size(); ++side) {
      if (wanted.contains(places[side]))
        filled[side] += file.tensors.emplace(places[side], tensor).second ? 1 : 0;
    }
    if (!wanted.contains(places[0]) && !wanted.contains(places[1])) ++unused;
  }
  const std::string stem = "vmunet.patch_embed.proj.weight";
  if (file.tensors.contains(stem)) widen_stem(context, file.tensors[stem], wanted.at(stem).size(1));
  const std::regex of_decoder(R"(layers_up\.\d\.(upsample|blocks\.\d+)|final_up|final_conv)");
  context.note(
      fmt::format("They are a classifier's. It fills {} tensors of the encoder and {} of the "
                  "decoder, and {} of its own have no place. {}",
                  filled[0], filled[1], unused, add_fresh(model, file.tensors, of_decoder)));
  return file;
}

io::TensorFile for_upernet(Context& context, const Model& model, io::TensorFile file) {
  const bool is_whole = has_name_with(file, "decode_head.");
  if (is_whole) file = strip_prefix(*model.module, file);
  const std::string prefix = "backbone.";
  const Stored backbone =
      is_whole ? models::with_vmamba_names(file.under(prefix)).tensors : vmamba_in(context, file);
  std::erase_if(file.tensors,
                [&](const auto& entry) { return !is_whole || entry.first.starts_with(prefix); });
  for (const auto& [name, tensor] : backbone) file.tensors.emplace(prefix + name, tensor);
  if (is_whole) return file;

  const std::string stem = "backbone.patch_embed.0.weight";
  if (file.tensors.contains(stem))
    widen_stem(context, file.tensors[stem], tensors_of(model).at(stem).size(1));
  const std::regex of_heads(R"(outnorm\d|decode_head|auxiliary_head)");
  context.note(fmt::format("They are a classifier's. It fills {} tensors of the backbone. {}",
                           backbone.size(), add_fresh(model, file.tensors, of_heads)));
  return file;
}

}  // namespace lockstep::trainer::segment
