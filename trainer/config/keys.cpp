#include "keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/trainer/config/values.h>

namespace lockstep::trainer {
namespace {

using Path = Config::Path;
using Names = std::vector<std::string>;

template <class T, class Parse>
void assign(T& member, const Entry& entry, const Parse& parse) {
  if (entry.kind == Entry::Kind::empty)
    throw BadValue("it has no value. Give one, or leave the key out.");
  if (entry.kind == Entry::Kind::list) throw BadValue("it takes one value, and not a list.");
  member = parse(entry.values[0]);
}

template <class T, class Parse>
void assign(std::vector<T>& member, const Entry& entry, const Parse& parse) {
  if (entry.kind == Entry::Kind::empty)
    throw BadValue("it has no value. Give a list such as [1, 2], or [].");
  if (entry.kind == Entry::Kind::scalar && entry.values[0].find(',') != std::string::npos) {
    throw BadValue(fmt::format("a list goes in brackets: [{:.60}].", entry.values[0]));
  }
  member.clear();
  for (const std::string& value : entry.values) member.push_back(parse(value));
}

template <class T, class Parse>
void assign(std::optional<T>& member, const Entry& entry, const Parse& parse) {
  member.reset();
  if (entry.kind != Entry::Kind::empty) assign(member.emplace(), entry, parse);
}

template <class T>
std::string show(const T& value) {
  return fmt::format("{}", value);
}
std::string show(const Path& path) { return path.empty() ? "unset" : path.string(); }
std::string show(const Names& names) { return fmt::format("[{}]", fmt::join(names, ", ")); }
template <class T>
std::string show(const std::optional<T>& value) {
  return value ? show(*value) : "unset";
}

class Table {
 public:
  template <class T, class Parse>
  Table& add(const char* name, T& member, const Parse& parse) {
    keys.push_back({name, [&member, parse](const Entry& entry) { assign(member, entry, parse); },
                    [&member] { return show(member); }});
    return *this;
  }
  /// A path that may be left empty.
  Table& input(const char* name, Path& member) {
    add(name, member, to_path);
    keys.back().set = [&member, set = keys.back().set](const Entry& entry) {
      entry.kind == Entry::Kind::empty ? member.clear() : set(entry);
    };
    return *this;
  }
  Table& when(const char* selector, Names values) {
    keys.back().condition = {selector, std::move(values)};
    return *this;
  }
  void fixed() { keys.back().fixed = true; }

  std::vector<Key> keys;
};

auto integer(double least, double most = 1e12) {
  return [=](const std::string& text) { return to_integer(text, {least, most}); };
}
auto real(Range range) {
  return [=](const std::string& text) { return to_real(text, range); };
}
auto choice(const Names& choices) {
  return [=](const std::string& text) { return to_choice(text, choices); };
}
std::string word(const std::string& text) { return text; }

constexpr Range kPositive{.least = 0, .above_least = true};
constexpr Range kNotNegative{.least = 0};
constexpr Range kBelowOne{.least = 0, .most = 1, .below_most = true};

void add_model(Table& t, Config::Model& m, const ModelNames& models) {
  Names vmambas = models.vmamba_presets;
  vmambas.emplace_back("vmamba");
  Names all = vmambas;
  all.insert(all.end(), {"resnet18", "resnet50", "mlp", "torchscript", "causal_lm"});
  all.insert(all.end(), models.registered.begin(), models.registered.end());

  t.add("model.name", m.name, choice(all)).fixed();
  t.input("model.weights", m.weights);
  t.add("model.weights_ema", m.weights_ema, to_flag).when("task", {"classify"});
  t.add("model.weights_key", m.weights_key, word).when("task", {"classify"});
  t.add("model.weights_prefix", m.weights_prefix, word).when("task", {"classify"});
  t.add("model.num_classes", m.num_classes, integer(1, 1e6)).when("task", {"classify"}).fixed();
  t.add("model.dtype", m.dtype, choice({"fp32", "bf16"})).fixed();
  t.add("model.freeze", m.freeze, word);
  t.add("model.sync_batch_norm", m.sync_batch_norm, to_flag).when("task", {"classify"});
  t.add("model.family", m.family, choice({"v2", "vanilla"})).when("model.name", {"vmamba"}).fixed();
  t.add("model.width", m.width, integer(2, 4096)).when("model.name", vmambas).fixed();
  t.add("model.depths", m.depths, integer(1, 1000)).when("model.name", vmambas).fixed();
  t.add("model.d_state", m.d_state, integer(1, 256)).when("model.name", vmambas).fixed();
  t.add("model.ssm_ratio", m.ssm_ratio, real({0, 64, true})).when("model.name", vmambas).fixed();
  t.add("model.mlp_ratio", m.mlp_ratio, real({0, 64})).when("model.name", vmambas).fixed();
  t.add("model.drop_path", m.drop_path, real(kBelowOne)).when("model.name", vmambas);
  t.add("model.hidden", m.hidden, integer(1, 1e6)).when("model.name", {"mlp"}).fixed();
  t.add("model.dropout", m.dropout, real(kBelowOne)).when("model.name", {"mlp"});
  t.add("model.lora.rank", m.lora_rank, integer(1, 4096)).when("model.name", {"causal_lm"}).fixed();
  t.add("model.lora.alpha", m.lora_alpha, real(kPositive))
      .when("model.name", {"causal_lm"})
      .fixed();
  t.add("model.lora.targets", m.lora_targets, word).when("model.name", {"causal_lm"}).fixed();
  t.add("model.lora.merge", m.lora_merge, to_flag).when("model.name", {"causal_lm"});
}

void add_data(Table& t, Config::Data& d) {
  const Names images{"image_folder"};
  t.add("data.format", d.format, choice({"image_folder", "idx", "tensors", "jsonl"})).fixed();
  t.input("data.train", d.train);
  t.input("data.val", d.val);
  t.add("data.val_fraction", d.val_fraction, real(kBelowOne)).when("data.format", images).fixed();
  t.add("data.image_size", d.image_size, integer(4, 4096)).when("data.format", images);
  t.add("data.augment", d.augment, choice({"none", "basic", "imagenet"}))
      .when("data.format", images);
  t.add("data.shuffle", d.shuffle, to_flag).fixed();
  t.add("data.workers", d.workers, integer(0, 256));
  t.add("data.skip_unreadable", d.skip_unreadable, integer(0)).when("data.format", images);
}

void add_train(Table& t, Config::Train& r) {
  t.add("train.epochs", r.epochs, integer(1, 1e9));
  t.add("train.max_steps", r.max_steps, integer(1));
  t.add("train.batch_size", r.batch_size, integer(1, 1e9)).fixed();
  t.add("train.micro_batch_size", r.micro_batch_size, integer(1, 1e9));
  t.add("train.drop_last", r.drop_last, to_flag).fixed();
  t.add("train.precision", r.precision, choice({"fp32", "bf16", "fp16"}));
  t.add("train.clip_norm", r.clip_norm, real(kPositive));
  t.add("train.sharding", r.sharding, choice({"auto", "none", "optimizer", "full"}));
  t.add("train.activation_checkpointing", r.activation_checkpointing, to_flag);
  t.add("train.label_smoothing", r.label_smoothing, real(kBelowOne)).when("task", {"classify"});
  t.add("train.mixup", r.mixup, real(kNotNegative)).when("task", {"classify"});
  t.add("train.cutmix", r.cutmix, real(kNotNegative)).when("task", {"classify"});
  t.add("train.ema_decay", r.ema_decay, real(kBelowOne));
  t.add("train.tf32", r.tf32, to_flag);
  t.add("train.cudnn_benchmark", r.cudnn_benchmark, to_flag);
  t.add("train.log_every", r.log_every, integer(1));
  t.add("train.trace_steps", r.trace_steps, integer(0, 1000));
}

void add_optimizer(Table& t, Config::Optimizer& o) {
  t.add("optimizer.name", o.name, choice({"adamw", "sgd"})).fixed();
  t.add("optimizer.lr", o.lr, real(kNotNegative));
  t.keys.push_back({std::string(kLrScales),
                    [&o](const Entry& entry) {
                      if (entry.key == kLrScales) {
                        if (!entry.values.empty())
                          throw BadValue("it takes patterns with factors, such as {\"fc.*\": 10}.");
                        return;
                      }
                      auto& scale =
                          o.lr_scales.emplace_back(entry.key.substr(kLrScales.size() + 1), 1);
                      assign(scale.second, entry, real(kNotNegative));
                    },
                    [&o] { return show(o.lr_scales); }});
  t.add("optimizer.weight_decay", o.weight_decay, real(kNotNegative));
  t.add("optimizer.decay_vectors", o.decay_vectors, to_flag);
  t.add("optimizer.betas", o.betas, real(kBelowOne)).when("optimizer.name", {"adamw"});
  t.add("optimizer.eps", o.eps, real(kPositive)).when("optimizer.name", {"adamw"});
  t.add("optimizer.momentum", o.momentum, real(kBelowOne)).when("optimizer.name", {"sgd"});
  t.add("optimizer.nesterov", o.nesterov, to_flag).when("optimizer.name", {"sgd"});
}

}  // namespace

std::vector<Key> keys_of(Config& c, const ModelNames& models) {
  Table t;
  t.add("seed", c.seed, integer(0, 9e18)).fixed();
  t.add("output", c.output, to_path);
  t.add("task", c.task, choice({"classify", "sft", "dpo"})).fixed();
  add_model(t, c.model, models);
  add_data(t, c.data);
  add_train(t, c.train);
  add_optimizer(t, c.optimizer);
  t.add("schedule.name", c.schedule.name, choice({"constant", "cosine"}));
  t.add("schedule.warmup_steps", c.schedule.warmup_steps, integer(0));
  t.add("schedule.warmup_epochs", c.schedule.warmup_epochs, real({0, 1e6}));
  t.add("schedule.start_lr", c.schedule.start_lr, real(kNotNegative));
  t.add("schedule.final_lr", c.schedule.final_lr, real(kNotNegative))
      .when("schedule.name", {"cosine"});
  t.add("checkpoint.every_steps", c.checkpoint.every_steps, integer(0));
  t.add("checkpoint.keep", c.checkpoint.keep, integer(1, 1e6));
  t.add("distributed.backend", c.distributed.backend, choice({"auto", "nccl", "mpi", "shm"}));
  t.add("distributed.timeout_s", c.distributed.timeout_s, real({0, 1e8, true}));
  t.add("distributed.bucket_mb", c.distributed.bucket_mb, real({0, 1e6, true}));
  t.add("distributed.compression", c.distributed.compression, choice({"none", "bf16"}));
  t.add("dpo.beta", c.dpo_beta, real(kPositive)).when("task", {"dpo"});
  return std::move(t.keys);
}

}  // namespace lockstep::trainer
