// Every struct of options keeps the names, the order and the defaults of its fields. A new field
// may only follow the last one, and needs a default.
#include <lockstep/models/causal_lm.h>
#include <lockstep/models/lora.h>
#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/vmamba.h>

#include "checks.h"

namespace compat {
namespace {

/// `fields` lists what a struct holds. The same values are given by name and by position.
template <class Options, class Fields>
void expect_fields(const Fields& fields, const Options& defaults, const Options& by_name,
                   const Options& by_position, Line line = Line::current()) {
  expect(fields(Options{}) == fields(defaults), line);
  expect(fields(by_name) == fields(by_position), line);
}

void check_core_options() {
  using lockstep::Backend;
  constexpr std::chrono::duration<double> kSoon(1.5);
  expect_fields<lockstep::GroupOptions>(
      [](const auto& o) { return std::tuple(o.backend, o.timeout, o.print_table); },
      {Backend::automatic, std::nullopt, true},
      {.backend = Backend::nccl, .timeout = kSoon, .print_table = false},
      {Backend::nccl, kSoon, false});

  const nn::Weights none = [](const std::string&) { return Tensor(); };
  expect_fields<lockstep::DataParallelOptions>(
      [](const auto& o) {
        return std::tuple(o.sharding, o.bucket_bytes, o.compression, o.check_replicas_every,
                          static_cast<bool>(o.weights));
      },
      {Sharding::none, 25 << 20, std::nullopt, 500, nullptr},
      {.sharding = Sharding::full,
       .bucket_bytes = 1,
       .compression = at::kBFloat16,
       .check_replicas_every = 2,
       .weights = none},
      {Sharding::full, 1, at::kBFloat16, 2, none});

  expect_fields<lockstep::StepOptions>([](const auto& o) { return o.clip_norm; }, {std::nullopt},
                                       {.clip_norm = 2}, {2});
  expect_fields<lockstep::CheckpointOptions>([](const auto& o) { return o.keep; }, {3}, {.keep = 1},
                                             {1});
  expect_fields<lockstep::LossScalerOptions>(
      [](const auto& o) {
        return std::tuple(o.initial_scale, o.growth_factor, o.backoff_factor, o.growth_interval);
      },
      {65536, 2, 0.5, 2000},
      {.initial_scale = 8.5, .growth_factor = 1.5, .backoff_factor = 0.25, .growth_interval = 3},
      {8.5, 1.5, 0.25, 3});
  expect_fields<lockstep::ScheduleOptions>(
      [](const auto& o) {
        return std::tuple(o.warmup_steps, o.cosine_steps, o.start_factor, o.final_factor);
      },
      {0, std::nullopt, 0, 0},
      {.warmup_steps = 1, .cosine_steps = 2, .start_factor = 0.3, .final_factor = 0.4},
      {1, 2, 0.3, 0.4});
  expect_fields<lockstep::SamplerOptions>(
      [](const auto& o) { return std::tuple(o.batch_size, o.shuffle, o.seed, o.drop_last); },
      {1, true, 0, false}, {.batch_size = 4, .shuffle = false, .seed = 3, .drop_last = true},
      {4, false, 3, true});
  expect_fields<lockstep::Share>([](const auto& o) { return std::tuple(o.begin, o.size); }, {0, 0},
                                 {.begin = 1, .size = 2}, {1, 2});
  expect_fields<lockstep::Mean::Result>([](const auto& o) { return std::tuple(o.value, o.count); },
                                        {0, 0}, {.value = 0.5, .count = 2}, {0.5, 2});
}

void check_layer_options() {
  expect_fields<nn::LinearOptions>(
      [](const auto& o) { return std::tuple(o.bias, static_cast<bool>(o.init)); }, {true, nullptr},
      {.bias = false, .init = nn::constant(1)}, {false, nn::constant(1)});
  expect_fields<nn::Conv2dOptions>(
      [](const auto& o) {
        return std::tuple(o.kernel, o.stride, o.padding, o.groups, o.bias, o.layout,
                          static_cast<bool>(o.init));
      },
      {3, 1, 0, 1, true, at::MemoryFormat::Contiguous, nullptr},
      {.kernel = 5,
       .stride = 2,
       .padding = 3,
       .groups = 4,
       .bias = false,
       .layout = at::MemoryFormat::ChannelsLast,
       .init = nn::constant(1)},
      {5, 2, 3, 4, false, at::MemoryFormat::ChannelsLast, nn::constant(1)});
}

void check_vision_options() {
  using namespace lockstep::models;
  expect_fields<MlpOptions>(
      [](const auto& o) { return std::tuple(o.inputs, o.hidden, o.outputs, o.dropout); },
      {784, {256, 256}, 10, 0}, {.inputs = 1, .hidden = {2, 3}, .outputs = 4, .dropout = 0.5},
      {1, {2, 3}, 4, 0.5});
  expect_fields<ResNetOptions>(
      [](const auto& o) { return std::tuple(o.depth, o.num_classes, o.in_channels); },
      {18, 1000, 3}, {.depth = 50, .num_classes = 2, .in_channels = 1}, {50, 2, 1});
  expect_fields<SS2DOptions>(
      [](const auto& o) { return std::tuple(o.channels, o.d_state, o.ssm_ratio, o.family); },
      {96, 1, 1, VMambaFamily::v2},
      {.channels = 4, .d_state = 3, .ssm_ratio = 1.5, .family = VMambaFamily::vanilla},
      {4, 3, 1.5, VMambaFamily::vanilla});
  expect_fields<VMambaOptions>(
      [](const auto& o) {
        return std::tuple(o.family, o.width, o.depths, o.d_state, o.ssm_ratio, o.mlp_ratio,
                          o.drop_path, o.num_classes, o.in_channels);
      },
      {VMambaFamily::v2, 96, {2, 2, 8, 2}, 1, 1, 4, 0, 1000, 3},
      {.family = VMambaFamily::vanilla,
       .width = 8,
       .depths = {1, 2},
       .d_state = 3,
       .ssm_ratio = 1.5,
       .mlp_ratio = 2.5,
       .drop_path = 0.5,
       .num_classes = 6,
       .in_channels = 7},
      {VMambaFamily::vanilla, 8, {1, 2}, 3, 1.5, 2.5, 0.5, 6, 7});
}

void check_language_options() {
  using namespace lockstep::models;
  expect_fields<LoraOptions>([](const auto& o) { return std::tuple(o.rank, o.alpha, o.targets); },
                             {8, 8, {"q_proj", "v_proj"}},
                             {.rank = 2, .alpha = 0.5, .targets = {"all-linear"}},
                             {2, 0.5, {"all-linear"}});
  const auto of_rope = [](const RopeScaling& o) {
    return std::tuple(o.factor, o.original_positions, o.low_freq_factor, o.high_freq_factor);
  };
  expect_fields<RopeScaling>(
      of_rope, {1, 0, 1, 4},
      {.factor = 8.5, .original_positions = 32, .low_freq_factor = 1.5, .high_freq_factor = 2.5},
      {8.5, 32, 1.5, 2.5});
  // One flag at a time is set, so that no two of them can trade places unseen.
  for (int flag = 0; flag < 4; ++flag) {
    expect_fields<CausalLmOptions>(
        [&](const auto& o) {
          return std::tuple(o.vocabulary, o.hidden, o.intermediate, o.layers, o.heads,
                            o.key_value_heads, o.head_dim, o.max_positions, o.norm_eps,
                            o.rope_theta, of_rope(o.rope_scaling), o.qkv_bias, o.output_bias,
                            o.mlp_bias, o.tied_embeddings, o.padding_token);
        },
        {0, 0, 0, 0, 0, 0, 0, 2048, 1e-6, 10000, {}, false, false, false, false, -1},
        {.vocabulary = 1,
         .hidden = 2,
         .intermediate = 3,
         .layers = 4,
         .heads = 5,
         .key_value_heads = 6,
         .head_dim = 7,
         .max_positions = 8,
         .norm_eps = 0.5,
         .rope_theta = 9.5,
         .rope_scaling = {.factor = 2},
         .qkv_bias = flag == 0,
         .output_bias = flag == 1,
         .mlp_bias = flag == 2,
         .tied_embeddings = flag == 3,
         .padding_token = 10},
        {1, 2, 3, 4, 5, 6, 7, 8, 0.5, 9.5, {2}, flag == 0, flag == 1, flag == 2, flag == 3, 10});
  }
}

}  // namespace

void check_options() {
  check_core_options();
  check_layer_options();
  check_vision_options();
  check_language_options();
}

}  // namespace compat
