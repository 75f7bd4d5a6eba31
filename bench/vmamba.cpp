// A step of VMamba-T through the first release's API alone, so that it builds against both.
// usage: bench-vmamba FOLDER fp32|bf16
#include <lockstep/lockstep.h>
#include <lockstep/models/vmamba.h>

#include "timing.h"

int main(int /*argc*/, char** argv) {
  using namespace lockstep;
  const std::filesystem::path folder = argv[1];
  const at::ScalarType dtype = std::string_view(argv[2]) == "bf16" ? at::kBFloat16 : at::kFloat;
  const ProcessGroup group = init_process_group({.print_table = false});
  const c10::Device device = group.device();

  const io::TensorFile data = io::open_safetensors(folder / "data.safetensors");
  const at::Tensor inputs = data.at("input").read()[0][group.rank()].to(device);
  const at::Tensor labels = data.at("labels").read()[0][group.rank()].to(device);
  models::VMamba model{models::VMambaOptions{}};
  DistributedDataParallel ddp(
      group, *model,
      {.sharding = Sharding::optimizer,
       .weights = match_weights(*model, io::open_weights(folder / "model.safetensors")).weights});
  AdamW optimizer(ddp, model->parameters(), 1e-5);

  at::Tensor loss;
  const double time = bench::milliseconds(1, device, [&] {
    optimizer.zero_grad();
    {
      const Autocast autocast(device, dtype);
      loss = at::cross_entropy_loss(model->forward(inputs), labels, {}, at::Reduction::Sum);
    }
    ddp.backward(loss, labels.size(0));
    optimizer.step();
  });
  if (group.rank() != 0) return 0;
  bench::result("step_ms", time);
  bench::result("loss", loss.item<double>() / static_cast<double>(labels.size(0)));
}
