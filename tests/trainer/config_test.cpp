#include <fstream>
#include <regex>

#include <lockstep/io/file.h>
#include <lockstep/trainer/run/job_definition.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

using trainer::JobDefinition;

std::unique_ptr<JobDefinition> load(const std::string& text,
                                    const std::vector<std::string>& overrides = {}) {
  const auto path = scratch_folder() / "job.yaml";
  io::write_file(path, text);
  auto job = std::make_unique<JobDefinition>(trainer::with_built_in_parts({}));
  job->load(trainer::Command::train, path, overrides);
  return job;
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

TEST(Config, NamesAKeyThatIsAskedForAsAnotherType) {
  const auto job = load("model: {name: mlp}");
  EXPECT_THAT(error_of([&] { job->config.get<double>("train.ema_decay"); }),
              HasSubstr("the key train.ema_decay was declared with another type"));
}

TEST(Config, ReadsWhatTheWriterMeant) {
  const auto job = load(
      "\xEF\xBB\xBF"
      "common: &common {max_steps: 1e5, epochs: 7}\r\nmodel:\r\n  name: MLP\r\nseed: "
      "010\r\noutput: ~/my runs\r\n"
      "train:\r\n  <<: *common\r\n  epochs: 10_000\r\n  drop_last: "
      "yes\r\nschedule:\r\noptimizer.lr: '3e-4'\r\n");
  const trainer::Settings& config = job->settings;
  EXPECT_EQ(config.train.max_steps, 100'000);
  EXPECT_EQ(config.train.epochs, 10'000);
  EXPECT_EQ(config.seed, 10);
  EXPECT_EQ(job->config.get<std::string>("model.name"), "mlp");
  EXPECT_EQ(config.output, std::string(std::getenv("HOME")) + "/my runs");
  EXPECT_TRUE(config.train.drop_last);
  EXPECT_EQ(config.optimizer.lr, 3e-4);
}

TEST(Config, OverridesReplaceTheFilesValuesAndWhatWentWithThem) {
  const auto job =
      load("model: {name: vmamba, width: 8}\ntrain: {max_steps: 5, clip_norm: 1}\n",
           {"model.name=mlp", "model.hidden=[3,4]", "train.epochs=2", "train.clip_norm=null",
            "output=a #1: b", "optimizer.lr_scales={\"layers.1\": 10}"});
  const trainer::Settings& config = job->settings;
  EXPECT_EQ(job->config.all().at("model.hidden"), "[3, 4]");
  EXPECT_FALSE(job->config.is_set("model.width") || config.train.max_steps ||
               config.train.clip_norm);
  EXPECT_EQ(config.output, "a #1: b");
  EXPECT_THAT(config.optimizer.lr_scales, ::testing::ElementsAre(::testing::Pair("layers.1", 10)));
}

TEST(Config, AMapOnTheCommandLineJoinsTheFilesOrReplacesIt) {
  const auto scales = [](const std::string& change) {
    return load("model: {name: mlp}\noptimizer: {lr_scales: {a: 2}}", {change})
        ->settings.optimizer.lr_scales;
  };
  EXPECT_EQ(scales("optimizer.lr_scales={b: 3}"), (trainer::NumberMap{{"a", 2}, {"b", 3}}));
  EXPECT_EQ(scales("optimizer.lr_scales:={b: 3}"), (trainer::NumberMap{{"b", 3}}));
  EXPECT_EQ(scales("optimizer:={lr: 3}"), trainer::NumberMap());
}

TEST(Config, TextOnTheCommandLineIsNotYaml) {
  const auto prompt = [](const std::string& text) {
    return load("task: sft\nmodel: {name: causal_lm}", {"generate.prompt=" + text})
        ->config.get<std::optional<std::string>>("generate.prompt");
  };
  for (const char* text : {"\"Hello\" in French?", "[1, 2, 3] reversed?", "{a: 1}", "'Tis", "~"})
    EXPECT_EQ(prompt(text), text);
  EXPECT_EQ(prompt("null"), std::nullopt);
  EXPECT_EQ(load("model: {name: mlp}", {"output=[old] runs"})->settings.output, "[old] runs");
}

// A config with keys of its own, and a task's defaults for some of them.
struct OwnKeys {
  explicit OwnKeys(const std::string& text, const std::vector<std::string>& overrides = {}) {
    trainer::Keys keys = config.keys();
    settings.declare(keys);
    keys.add("own.words", &words);
    keys.add("own.files", &files).input();
    keys.add("own.crop", &crop).saved_with_weights().formerly("0.875");
    io::write_file(file, text);
    config.read(file, overrides);
    config.add_defaults({"train.clip_norm=1", "schedule.warmup_steps=5", "optimizer.eps=0.5"});
  }

  std::filesystem::path file = scratch_folder() / "job.yaml";
  trainer::JobConfig config;
  trainer::Settings settings;
  std::vector<std::string> words;
  std::vector<std::filesystem::path> files;
  std::optional<double> crop;
};

TEST(Config, ATasksDefaultYieldsToNullAndToWhatExcludesIt) {
  OwnKeys plain("");
  OwnKeys in_file("train: {clip_norm: null}\nschedule: {warmup_epochs: 1}\noptimizer: {name: sgd}");
  OwnKeys on_line("", {"train.clip_norm=null"});
  for (OwnKeys* own : {&plain, &in_file, &on_line}) own->config.resolve_all();
  EXPECT_EQ(plain.settings.train.clip_norm, 1);
  EXPECT_EQ(plain.settings.schedule.warmup_steps, 5);
  EXPECT_EQ(in_file.settings.train.clip_norm, std::nullopt);
  EXPECT_EQ(in_file.settings.schedule.warmup_steps, 0);
  EXPECT_EQ(on_line.settings.train.clip_norm, std::nullopt);
}

TEST(Config, AResumeKeepsValuesOfEveryForm) {
  OwnKeys first(R"(
own: {words: ['*.bias', '1, 2', '"q" \\', '("x'], files: [job.yaml], crop: 0.1}
optimizer: {lr: 0.3333333333333333, lr_scales: {'a, "b"': 2, 'c.*': 0.5}}
train: {clip_norm: null, max_steps: 7}
distributed: {backend: nccl})");
  first.config.resolve_all();
  OwnKeys resumed("train: {epochs: 2}");
  resumed.config.add_resumed("out", first.config.all());
  resumed.config.resolve_all();
  EXPECT_EQ(resumed.words, first.words);
  EXPECT_THAT(resumed.files, ::testing::ElementsAre(resumed.file));
  EXPECT_EQ(resumed.crop, 0.1);
  EXPECT_EQ(resumed.settings.optimizer.lr, 1.0 / 3);
  EXPECT_EQ(resumed.settings.optimizer.lr_scales, first.settings.optimizer.lr_scales);
  EXPECT_EQ(resumed.settings.train.clip_norm, std::nullopt);
  EXPECT_EQ(resumed.settings.train.max_steps, std::nullopt);
  EXPECT_EQ(resumed.settings.distributed.backend, "auto");
}

TEST(Config, WhatWasStoredWithoutAKeyHasItsFormerValue) {
  OwnKeys run("");
  run.config.add_resumed("out", {{"seed", "7"}});
  OwnKeys old_weights("");
  old_weights.config.add_saved("weights", {{"step", "1"}});
  OwnKeys new_weights("");
  new_weights.config.add_saved("weights", {{"step", "1"}, {"own.crop", "unset"}});
  OwnKeys foreign_weights("");
  foreign_weights.config.add_saved("weights", {});
  for (OwnKeys* own : {&run, &old_weights, &new_weights, &foreign_weights})
    own->config.resolve_all();
  EXPECT_FALSE(run.settings.model.sync_batch_norm);
  EXPECT_EQ(run.settings.train.clip_norm, std::nullopt);
  EXPECT_EQ(run.crop, 0.875);
  EXPECT_EQ(old_weights.crop, 0.875);
  EXPECT_EQ(new_weights.crop, std::nullopt);
  EXPECT_EQ(foreign_weights.crop, std::nullopt);
  EXPECT_TRUE(foreign_weights.settings.model.sync_batch_norm);
}

TEST(Config, AKeyOfAnotherTaskOrModelSaysWhereItBelongs) {
  EXPECT_THAT(fault_in("model.width: 8\n"),
              AllOf(HasSubstr("no effect with model.name mlp"), HasSubstr("vmamba_tiny_s1l8")));
  EXPECT_THAT(fault_in("model.lora.rank: 8\n"),
              HasSubstr("no effect with task classify. It goes with: dpo, grpo, sft."));
  EXPECT_THAT(fault_in("data: {format: jsonl}\n"), HasSubstr("jsonl goes with task"));
  EXPECT_THAT(fault_in("dpo: {beta: 1}\n"), HasSubstr("no effect with task classify"));
}

TEST(Config, TextAsEditorsSaveIt) {
  const std::string lines = "# caf\xC3\xA9\nmodel: {name: mlp}\noutput: runs/a\nseed: 3\n";
  const auto replaced = [&](const char* from, const char* to) {
    return std::regex_replace(lines, std::regex(from), to);
  };
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char letter : replaced("\xC3\xA9|\n", "\r\n")) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& text : {little, big, replaced("\xC3\xA9", "\xE9"), replaced(": ", ":\t"),
                                  "---\n" + lines + "...\n"}) {
    const auto job = load(text);
    EXPECT_EQ(job->settings.output, "runs/a") << text;
    EXPECT_EQ(job->settings.seed, 3) << text;
  }
}

TEST(Config, RefusesWhatWordProcessorsPutInPlaceOfQuotesAndSpaces) {
  for (const char* rest : {"output: “runs/a”\n", "model.freeze: [‘a, b’]\n", "„seed“: 3\n"})
    EXPECT_THAT(fault_in(rest), AllOf(HasSubstr("job.yaml:2:"), HasSubstr("curly quote"))) << rest;
  for (const char* rest :
       {"output: a\u00A0\n", "output: a\u00A0# b\n", "seed:\u00A03\ntask: classify\n",
        "train:\n\u00A0 epochs: 3\n", "train:\n  epochs:\u00A03\n", "\u00A0\nseed: 3\n"})
    EXPECT_THAT(fault_in(rest), HasSubstr("no-break space")) << rest;
  EXPECT_THAT(fault_in("# a\rseed: 3\r"), HasSubstr("job.yaml:2: this line ends in a lone CR"));
  const auto job = load("model: {name: mlp} # “a”\u00A0\noutput: \"“a”\u00A0b\"");
  EXPECT_EQ(job->settings.output, "“a”\u00A0b");
  EXPECT_EQ(load("model: {name: mlp}\noutput: Ann’s “runs”")->settings.output, "Ann’s “runs”");
}

TEST(Config, TheReferenceHasEveryKeyWithItsDefault) {
  std::map<std::string, std::string> documented;
  std::ifstream page(reference_file("../../docs/config.md"));
  const std::regex row(R"(^\| `([a-z_0-9.]+)` \| `?([^|`]*)`? \|)");
  std::smatch found;
  for (std::string line; std::getline(page, line) && line != "## Data formats";) {
    if (std::regex_search(line, found, row)) documented[found[1]] = found[2];
  }
  const JobDefinition job(trainer::with_built_in_parts({}));
  std::map<std::string, std::string> defaults;
  for (const auto& key : job.config.declarations()) defaults.emplace(key.name, trainer::show(key));
  EXPECT_THAT(documented, ::testing::ContainerEq(defaults));
}

}  // namespace
}  // namespace lockstep::test
