#include <lockstep/models/mlp.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

models::Mlp without_storage(const std::vector<int64_t>& hidden, int64_t outputs = 10) {
  const nn::WithoutStorage later;
  return models::Mlp(models::MlpOptions{.inputs = 8, .hidden = hidden, .outputs = outputs});
}

io::TensorFile saved(const torch::nn::Module& model) {
  const auto pairs = model.named_parameters().pairs();
  const auto path = scratch_folder() / "model.safetensors";
  io::save_safetensors(path, {pairs.begin(), pairs.end()});
  return io::open_safetensors(path);
}

TEST(WithoutStorage, AHugeModelTakesNoMemoryAndCannotBeUsedUnfilled) {
  auto model = without_storage({1'000'000, 1'000'000});
  for (const Tensor& parameter : model->parameters())
    EXPECT_EQ(parameter.storage().nbytes(), sizeof(float));
  EXPECT_THAT(error_of([&] { nn::fill(*model, {}); }),
              HasSubstr("\"layers.0.weight\" was built without storage"));
}

TEST(WithoutStorage, KeepsTheLayoutOfAConvolution) {
  for (const auto [in, kernel] : {std::array{2, 3}, {5, 2}, {1, 3}, {4, 1}}) {
    const nn::Conv2dOptions options{.kernel = kernel, .layout = at::MemoryFormat::ChannelsLast};
    const nn::Conv2d eager(in, 3, options);
    const nn::WithoutStorage later;
    nn::Conv2d conv(in, 3, options);
    EXPECT_THAT(error_of([&] { nn::fill(*conv, {}); }), HasSubstr("\"weight\" was built without"));
    const nn::Weights weights = nn::seeded_weights(*conv, 1);
    nn::fill(*conv, weights);
    EXPECT_TRUE(conv->weight.is_contiguous(at::MemoryFormat::ChannelsLast));
    EXPECT_EQ(conv->weight.strides(), eager->weight.strides());
    EXPECT_TRUE(conv->weight.equal(weights("weight")));
  }
}

TEST(SeededWeights, DependOnTheSeedAndTheNameAlone) {
  const nn::Weights small = nn::seeded_weights(*without_storage({8}), 1);
  const nn::Weights large = nn::seeded_weights(*without_storage({8, 8, 3}), 1);
  EXPECT_TRUE(small("layers.0.weight").equal(large("layers.0.weight")));
  EXPECT_FALSE(large("layers.0.weight").equal(large("layers.1.weight")));
  EXPECT_FALSE(small("layers.0.weight")
                   .equal(nn::seeded_weights(*without_storage({8}), 2)("layers.0.weight")));
}

TEST(MatchWeights, OnlyTheHeadMayBeReplaced) {
  const io::TensorFile file =
      saved(*models::Mlp(models::MlpOptions{.inputs = 8, .hidden = {4}, .outputs = 1000}));
  EXPECT_THAT(match_weights(*without_storage({4}, 5), file, "layers.1.").replaced,
              ::testing::ElementsAre("layers.1.weight", "layers.1.bias"));
  EXPECT_THAT(error_of([&] { match_weights(*without_storage({4}, 5), file); }),
              HasSubstr("layers.1.weight is [5, 4] here but [1000, 4]"));
  EXPECT_THAT(error_of([&] { match_weights(*without_storage({6}, 5), file, "layers.1."); }),
              HasSubstr("layers.0.weight is [6, 8] here"));
  EXPECT_THAT(error_of([&] { match_weights(*torch::nn::Linear(2, 2), file); }),
              HasSubstr("no name in this file matches"));
}

}  // namespace
}  // namespace lockstep::test
