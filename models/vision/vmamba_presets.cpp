// What the published VMamba models look like: their sizes, and the spellings in their files.
#include <lockstep/models/vmamba.h>

namespace lockstep::models {
namespace {

VMambaOptions v2(int64_t width, int64_t depth, double ssm_ratio, double drop_path) {
  return {
      .width = width, .depths = {2, 2, depth, 2}, .ssm_ratio = ssm_ratio, .drop_path = drop_path};
}

VMambaOptions vanilla(int64_t width, int64_t depth, double drop_path) {
  return {.family = VMambaFamily::vanilla,
          .width = width,
          .depths = {2, 2, depth, 2},
          .d_state = 16,
          .ssm_ratio = 2,
          .mlp_ratio = 0,
          .drop_path = drop_path};
}

using Renames = std::vector<std::pair<std::string_view, std::string_view>>;

// With a dot in front of the name, a pattern that starts with "^" matches only there.
std::string rename(const std::string& name, const Renames& renames) {
  std::string dotted = "^." + name;
  for (const auto& [from, to] : renames) {
    const size_t at = dotted.find(from);
    if (at != std::string::npos) dotted.replace(at, from.size(), to);
  }
  return dotted.substr(2);
}

}  // namespace

const std::map<std::string, VMambaOptions>& vmamba_presets() {
  static const std::map<std::string, VMambaOptions> presets{
      {"vmamba_tiny_s1l8", v2(96, 8, 1, 0.2)},       {"vmamba_small_s1l20", v2(96, 20, 1, 0.3)},
      {"vmamba_base_s1l20", v2(128, 20, 1, 0.5)},    {"vmamba_tiny_s2l5", v2(96, 5, 2, 0.2)},
      {"vmamba_small_s2l15", v2(96, 15, 2, 0.3)},    {"vmamba_base_s2l15", v2(128, 15, 2, 0.6)},
      {"vanilla_vmamba_tiny", vanilla(96, 9, 0.2)},  {"vanilla_vmamba_small", vanilla(96, 27, 0.3)},
      {"vanilla_vmamba_base", vanilla(128, 27, 0.6)}};
  return presets;
}

io::TensorFile with_vmamba_names(io::TensorFile file) {
  Renames renames{{"^.patch_embed.proj.", "^.patch_embed.0."},
                  {"^.patch_embed.norm.", "^.patch_embed.2."},
                  {"^.norm.", "^.classifier.norm."},
                  {"^.head.", "^.classifier.head."},
                  {".ln_1.", ".norm."},
                  {".self_attention.", ".op."},
                  {".x_proj.weight", ".x_proj_weight"},
                  {".dt_projs.weight", ".dt_projs_weight"}};
  // In v2 files downsample.1 is a convolution, and there is no downsample.2.
  if (file.tensors.contains("layers.0.downsample.2.weight")) {
    renames.emplace_back(".downsample.1.", ".downsample.norm.");
    renames.emplace_back(".downsample.2.", ".downsample.reduction.");
  }
  for (auto& [name, tensor] : std::exchange(file.tensors, {})) {
    std::vector<int64_t>& shape = tensor.shape;
    const bool flattened = name.ends_with(".x_proj.weight") || name.ends_with(".dt_projs.weight");
    if (flattened && shape.size() >= 2 && shape[0] % 4 == 0) {
      shape[0] /= 4;
      shape.insert(shape.begin(), 4);
    }
    file.tensors.emplace(rename(name, renames), std::move(tensor));
  }
  return file;
}

}  // namespace lockstep::models
