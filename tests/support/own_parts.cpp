// The trainer with models and a callback of a user's own, for tests/trainer/test_own_parts.py.
#include <fmt/format.h>
#include <torch/torch.h>

#include <lockstep/nn/block.h>
#include <lockstep/trainer/callback.h>
#include <lockstep/trainer/model.h>
#include <lockstep/trainer/rewards.h>

namespace {

using namespace lockstep;

// It reads its inputs through a buffer of indices, which bf16 could not hold.
struct Shuffled : torch::nn::Module {
  Shuffled(const ClassifierShape& shape, int64_t width)
      : order(register_buffer("order", torch::arange(c10::multiply_integers(shape.input)).flip(0))),
        norm(register_module("norm", torch::nn::Linear(order.numel(), width))),
        head(register_module("head", torch::nn::Linear(width, shape.num_classes))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    return head(norm(x.flatten(1).index_select(1, order)));
  }

  torch::Tensor order;
  torch::nn::Linear norm;
  torch::nn::Linear head;
};

struct ShuffledFactory : trainer::ModelFactory {
  void declare(trainer::Keys& keys) override {
    keys.add("model.inner", &width).at_least(1).fixed().saved_with_weights();
  }

  trainer::Model build(trainer::Context& /*context*/, const ClassifierShape& shape) override {
    const auto module = std::make_shared<Shuffled>(shape, width);
    return {module, [module](const torch::Tensor& x) { return module->forward(x); }, "head."};
  }

  int64_t width = 5;
};

// It trains only the head of a model that comes from `model.weights`.
struct HeadOnly : trainer::Task {
  void setup(trainer::Context& /*context*/) override {
    model = shuffled = std::make_shared<Shuffled>(ClassifierShape{{300}, 3}, 5);
    for (const torch::Tensor& parameter : shuffled->norm->parameters())
      parameter.set_requires_grad(false);
    adapters = {"head"};
    train = std::make_shared<Noise>();
  }

  trainer::Loss loss(const data::Batch& batch, trainer::Step& /*step*/) override {
    return {shuffled->forward(batch["x"]).square().sum(), batch.size()};
  }

  struct Noise : data::Dataset {
    int64_t size() const override { return 6; }
    data::Sample get(int64_t /*index*/, data::Random& random) const override {
      return {{"x", torch::full({300}, random.normal())}};
    }
  };

  std::shared_ptr<Shuffled> shuffled;
};

// It logs the number of steps that it has seen, and may end the run.
struct Counter : trainer::Callback {
  void declare(trainer::Keys& keys) override { keys.add("counter.limit", &limit); }

  void on_step_end(trainer::Loop& loop) override {
    if (++seen == limit) loop.finish_early();
  }

  void on_validation_end(trainer::Loop& /*loop*/, trainer::Record& record) override {
    record.values.emplace_back("seen", seen);
  }

  void checkpoint(trainer::Loop& /*loop*/, Archive& archive) override {
    archive.field("seen", seen);
  }

  std::optional<int64_t> limit;
  int64_t seen = 0;
};

// It throws at the place, step and rank that FAULT names, as in "backward 3 1".
void fail_if_told(const trainer::Context& context, const char* place, int64_t step) {
  const char* const told = std::getenv("FAULT");
  if (told != nullptr && told == fmt::format("{} {} {}", place, step, context.group().rank()))
    throw std::runtime_error(fmt::format("a fault in {}", place));
}

// Before it may fail, each forward changes BatchNorm's statistics and a running mean of its own.
struct Fragile : trainer::Task {
  struct Layer : torch::nn::Module, nn::Block {
    torch::Tensor forward(const torch::Tensor& x) {
      return run({x}, [this](const Tensors& inputs) { return linear(inputs[0]).tanh(); });
    }

    torch::nn::Linear linear = register_module("linear", torch::nn::Linear(300, 300));
  };

  void setup(trainer::Context& context) override {
    this->context = &context;
    model = std::make_shared<torch::nn::Module>();
    model->register_module("norm", norm);
    for (size_t index = 0; index < 3; ++index)
      layers.push_back(model->register_module(std::to_string(index), std::make_shared<Layer>()));
    train = val = std::make_shared<Waves>();
    centre = centre.to(context.group().device());
  }

  trainer::Loss loss(const data::Batch& batch, trainer::Step& step) override {
    const torch::Tensor hidden = layers[0]->forward(norm(batch["x"]) + centre);
    if (step.training) {
      number = step.number;
      centre.lerp_(hidden.detach().mean(0), 0.5);
      fail_if_told(*context, "forward", number);
      hidden.register_hook(
          [this](const torch::Tensor&) { fail_if_told(*context, "backward", number); });
    } else if (std::exchange(validated, number) == number) {
      // A validation has one batch, and its second pass is that of the averaged weights.
      fail_if_told(*context, "average", number);
    }
    const torch::Tensor output = layers[2]->forward(layers[1]->forward(hidden));
    return {(output - torch::rand_like(output)).square().mean(1).sum(), batch.size()};
  }

  void checkpoint(Archive& archive) override { archive.per_rank("centre", centre); }

  struct Waves : data::Dataset {
    int64_t size() const override { return 6; }
    data::Sample get(int64_t index, data::Random& /*random*/) const override {
      return {{"x", (torch::arange(300.0) * (index + 1)).sin()}};
    }
  };

  const trainer::Context* context = nullptr;
  torch::nn::BatchNorm1d norm{300};
  std::vector<std::shared_ptr<Layer>> layers;
  torch::Tensor centre = torch::zeros({300});
  int64_t number = 0;
  int64_t validated = 0;
};

// With that task, it moves that mean by all that it has seen and drawn, and then may fail.
struct Meddler : trainer::Callback {
  void meddle(trainer::Loop& loop, const char* place, double seen) {
    auto* const task = dynamic_cast<Fragile*>(&loop.task());
    if (task == nullptr) return;
    sum += seen + loop.context().group().reduce(torch::rand({}).item<double>());
    task->centre += std::sin(sum);
    fail_if_told(loop.context(), place, loop.step());
  }

  void on_step_end(trainer::Loop& loop) override { meddle(loop, "step_end", 0); }
  void on_log(trainer::Loop& loop, const trainer::Record& record) override {
    meddle(loop, record.split == "val" ? "val_log" : "log", record.find("loss").value_or(0));
  }
  void on_train_end(trainer::Loop& loop) override { meddle(loop, "train_end", 0); }

  void checkpoint(trainer::Loop& /*loop*/, Archive& archive) override { archive.field("sum", sum); }

  double sum = 0;
};

// A segmenter that writes down its input, and the gradient of its logits, which shows the labels.
struct WitnessFactory : trainer::ModelFactory {
  void declare(trainer::Keys& keys) override { keys.add("model.folder", &folder); }

  trainer::Model build(trainer::Context& context, const ClassifierShape& shape) override {
    torch::nn::Conv2d conv(shape.input[0], shape.num_classes, 1);
    return {conv.ptr(),
            [this, conv, rank = context.group().rank()](const torch::Tensor& x) mutable {
              const torch::Tensor logits = conv(x);
              logits.register_hook([x, path = folder / fmt::format("{:03}-{}", ++calls, rank)](
                                       const torch::Tensor& gradient) {
                io::save_safetensors(path, {{"input", x}, {"gradient", gradient}});
              });
              return logits;
            }};
  }

  std::filesystem::path folder;
  int calls = 0;
};

std::optional<double> lengths(const trainer::Completion& completion) {
  return completion.completion_ids.size() + (100 * completion.prompt_ids.size());
}

}  // namespace

int main(int argc, char** argv) {
  const auto make = [](const ClassifierShape& shape) {
    return std::make_shared<Shuffled>(shape, 5);
  };
  Trainer trainer;
  trainer.register_task<HeadOnly>("head_only").register_model<WitnessFactory>("witness", "segment");
  trainer.register_task<Fragile>("fragile").register_callback<Meddler>();
  trainer::register_rewards(trainer, {{"lengths", lengths}});
  for (const char* name : {"plain", "not_a_vmamba", "causal_lm", "torchscript"})
    trainer.register_model(name, make, "head.");
  return trainer.register_model<ShuffledFactory>("keyed").register_callback<Counter>().main(argc,
                                                                                            argv);
}
