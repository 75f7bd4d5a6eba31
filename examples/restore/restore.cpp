// The trainer, with a task of your own: it learns to turn FOLDER/input/X into FOLDER/target/X.
#include <torch/torch.h>

#include <lockstep/data/images.h>
#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/task.h>
#include <lockstep/trainer/trainer.h>

namespace {

using namespace lockstep;
using torch::Tensor;

struct Pairs : data::Dataset {
  Pairs(const std::filesystem::path& root, int64_t patch, bool shifts)
      : root(root), names(data::list_images(root / "input").images), patch(patch), shifts(shifts) {}

  int64_t size() const override { return std::ssize(names); }
  std::string name_of(int64_t index) const override { return root / "input" / names[index]; }

  data::Sample get(int64_t index, data::Random& random) const override {
    Tensor input = data::read_image(name_of(index));
    Tensor target = data::read_image(root / "target" / names[index]);
    if (input.sizes() != target.sizes() || std::min(input.size(1), input.size(2)) < patch)
      throw std::invalid_argument(name_of(index) + ": it is too small, or unlike its target.");
    for (const int dim : {1, 2}) {
      const auto spare = static_cast<int>(input.size(dim) - patch);
      const int start = shifts ? random.up_to(spare) : spare / 2;
      input = input.narrow(dim, start, patch);
      target = target.narrow(dim, start, patch);
    }
    return {{"input", input}, {"target", target}};
  }

  std::filesystem::path root;
  std::vector<std::string> names;
  int64_t patch;
  bool shifts;
};

struct Restorer : torch::nn::Module {
  explicit Restorer(int64_t width)
      : head(register_module("head", nn::Conv2d(3, width, nn::Conv2dOptions{3, 1, 1}))),
        tail(register_module("tail", nn::Conv2d(width, 3, nn::Conv2dOptions{3, 1, 1}))) {
    for (const char* name : {"block1", "block2"})
      blocks.push_back(register_module(name, models::VSSBlock(models::SS2DOptions{width})));
  }

  Tensor forward(const Tensor& images) {
    Tensor map = head(images.to(head->weight.dtype())).permute({0, 2, 3, 1});
    for (models::VSSBlock& block : blocks) map = block(map);
    return images + tail(map.permute({0, 3, 1, 2}));
  }

  nn::Conv2d head;
  nn::Conv2d tail;
  std::vector<models::VSSBlock> blocks;
};

class Restore : public trainer::Task {
  void declare(trainer::Keys& keys) override {
    keys.add("restore.width", &width_).at_least(4).fixed().saved_with_weights();
    keys.add("restore.patch", &patch_).at_least(4);
  }

  void setup(trainer::Context& context) override {
    model = restorer_ = std::make_shared<Restorer>(width_);
    if (context.trains()) train = std::make_shared<Pairs>(context.train_path(), patch_, true);
    if (!context.val_path().empty())
      val = std::make_shared<Pairs>(context.val_path(), patch_, false);
    monitor = {.score = "psnr", .higher_is_better = true};
  }

  trainer::Loss loss(const data::Batch& batch, trainer::Step& step) override {
    const Tensor error = restorer_->forward(batch["input"]) - batch["target"];
    step.means["psnr"].add(-10 * error.square().mean({1, 2, 3}).log10(), batch.size());
    return {.sum = error.abs().mean({1, 2, 3}).sum(), .count = batch.size()};
  }

  int64_t width_ = 16;
  int64_t patch_ = 32;
  std::shared_ptr<Restorer> restorer_;
};

}  // namespace

int main(int argc, char** argv) {
  return Trainer().register_task<Restore>("restore").main(argc, argv);
}
