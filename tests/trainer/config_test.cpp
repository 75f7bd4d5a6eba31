#include <fstream>
#include <regex>

#include <lockstep/io/file.h>
#include <lockstep/trainer/config/config.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

using trainer::Config;

Config load(const std::string& text, const std::vector<std::string>& overrides = {}) {
  const auto path = scratch_folder() / "job.yaml";
  io::write_file(path, text);
  return trainer::load_config(path, overrides, {.vmamba_presets = {"vmamba_tiny_s1l8"}});
}

// The first line is the model's.
std::string fault_in(const std::string& rest, const std::vector<std::string>& overrides = {}) {
  return error_of([&] { load("model: {name: mlp}\n" + rest, overrides); });
}

TEST(Config, NamesTheFileTheLineTheKeyAndTheNearestThing) {
  EXPECT_THAT(fault_in("optimizer:\n  learing_rate: 1\n"),
              HasSubstr("job.yaml:3: there is no key \"optimizer.learing_rate\". Did you mean "
                        "\"optimizer.lr\"?"));
  EXPECT_THAT(fault_in("train:\n  epochs: 1\n  lr: 1\n"),
              AllOf(HasSubstr(":4:"), HasSubstr("Did you mean \"optimizer.lr\"")));
  EXPECT_THAT(fault_in("optimiser:\n  name: sgd\n"),
              AllOf(HasSubstr(":2:"), HasSubstr("\"optimizer.name\"")));
  EXPECT_THAT(fault_in("seed: 1\ntask: classify\nseed: 2\n"),
              HasSubstr(":4: the key \"seed\" is there twice"));
  EXPECT_THAT(fault_in("optimizer:\n  lr: 0,001\n"),
              AllOf(HasSubstr(":3: optimizer.lr:"), HasSubstr("Write 0.001")));
  EXPECT_THAT(fault_in("optimizer: {lr: 0,001}\n"), HasSubstr("write a number with a point"));
  EXPECT_THAT(fault_in("optimizer: {name: adam}\n"), HasSubstr("Did you mean \"adamw\"?"));
  EXPECT_THAT(fault_in("", {"train.bach_size=3"}),
              HasSubstr("the command line: there is no key \"train.bach_size\". Did you mean "
                        "\"train.batch_size\""));
}

TEST(Config, NeverFallsBackToADefault) {
  EXPECT_THAT(fault_in("train:\n  batch_size:\n"), HasSubstr("it has no value"));
  EXPECT_THAT(fault_in("train: {batch_size: 1.5}\n"), HasSubstr("whole number"));
  EXPECT_THAT(fault_in("train: {batch_size: 0}\n"), HasSubstr("at least 1"));
  EXPECT_THAT(fault_in("optimizer: {lr: .nan}\n"), HasSubstr("not a number"));
  EXPECT_THAT(fault_in("optimizer: {momentum: 0.9}\n"),
              HasSubstr("no effect with optimizer.name adamw"));
  EXPECT_THAT(error_of([] { load("model: {hidden: [3]}"); }),
              HasSubstr("model.name: it is not set"));
  EXPECT_THAT(fault_in("---\nseed: 1\n"), HasSubstr("a second document"));
  EXPECT_THAT(fault_in("data: {train: /no/such}\n"),
              HasSubstr("data.train: there is no \"/no/such\""));
  EXPECT_THAT(fault_in("x: &x {y: *x}\n"), HasSubstr("nests more than"));
}

TEST(Config, ReadsWhatTheWriterMeant) {
  const Config config = load(
      "\xEF\xBB\xBF"
      "common: &common {max_steps: 1e5, epochs: 7}\r\nmodel:\r\n\xC2\xA0 name: MLP\r\nseed: "
      "010\r\noutput: ~/my runs\r\n"
      "train:\r\n  <<: *common\r\n  epochs: 10_000\r\n  drop_last: "
      "yes\r\nschedule:\r\noptimizer.lr: '3e-4'\r\n");
  EXPECT_EQ(config.train.max_steps, 100'000);
  EXPECT_EQ(config.train.epochs, 10'000);
  EXPECT_EQ(config.seed, 10);
  EXPECT_EQ(config.model.name, "mlp");
  EXPECT_EQ(config.output, std::string(std::getenv("HOME")) + "/my runs");
  EXPECT_TRUE(config.train.drop_last);
  EXPECT_EQ(config.optimizer.lr, 3e-4);
}

TEST(Config, OverridesReplaceTheFilesValuesAndWhatWentWithThem) {
  const Config config =
      load("model: {name: vmamba, width: 8}\ntrain: {max_steps: 5, clip_norm: 1}\n",
           {"model.name=mlp", "model.hidden=[3,4]", "train.epochs=2", "train.clip_norm=null",
            "output=a #1: b", "optimizer.lr_scales={\"layers.1\": 10}"});
  EXPECT_THAT(config.model.hidden, ::testing::ElementsAre(3, 4));
  EXPECT_FALSE(config.model.width || config.train.max_steps || config.train.clip_norm);
  EXPECT_EQ(config.output, "a #1: b");
  EXPECT_THAT(config.optimizer.lr_scales, ::testing::ElementsAre(::testing::Pair("layers.1", 10)));
}

TEST(Config, TheReferenceHasEveryKeyWithItsDefault) {
  std::map<std::string, std::string> documented;
  std::ifstream page(reference_file("../../docs/config.md"));
  const std::regex row(R"(^\| `([a-z_0-9.]+)` \| `?([^|`]*)`? \|)");
  std::smatch found;
  for (std::string line; std::getline(page, line) && line != "## Data formats";) {
    if (std::regex_search(line, found, row)) documented[found[1]] = found[2];
  }
  auto defaults = load("model: {name: mlp}").all;
  defaults["model.name"] = "unset";
  EXPECT_THAT(documented, ::testing::ContainerEq(defaults));
}

}  // namespace
}  // namespace lockstep::test
