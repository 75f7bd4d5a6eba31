// lockstep's messages name remedies in C++. These are the same remedies in Python.
#include "binding.h"

namespace lockstep::python {

detail::Wording wording_for_python() {
  return {
      {"Call model->to(group.device()).",
       "Call model.to(\"cuda\") if it has a GPU. In each rank, \"cuda\" is the rank's own."},
      {"Move it with group.to_device, or use group.reduce for a plain number",
       "Move it to lockstep.group.device"},
      {"group.reduce", "lockstep.group.all_reduce"},
      {"`while (group.any(has_batch))`", "`while lockstep.group.any(has_batch):`"},
      {"`if (rank == 0)`", "`if rank == 0:`"},
      {"a group.slow_section()", "`with lockstep.group.slow_section():`"},
      {"Run `trainer doctor` the same way; with", "With"},
      {"If the program has used CUDA before it joined the job, join first.",
       "Start the script with lockstep-run, or import lockstep before anything that uses CUDA."},
      {"Run ./run build on this machine", "Install a PyTorch for this driver"},
      {"Build it with LOCKSTEP_ENV=cuda, or against a LibTorch with CUDA",
       "Install a PyTorch with CUDA, and then lockstep again"},
      {"choose the backend shm or mpi", "set CUDA_VISIBLE_DEVICES to nothing"},

      {"ddp.backward({}, 0)", "model.backward_mean(None, 0)"},
      {"({}, 0)", "(None, 0)"},
      {"ddp.backward(loss_sum, count)", "model.backward_mean(loss, weight)"},
      {"ddp.backward_mean", "model.backward_mean"},
      {"ddp.backward", "model.backward_mean"},
      {"zero_grad(true)", "zero_grad()"},
      {"broadcast_buffers: to false if each rank should keep its own, or to true",
       "broadcast_buffers: to False if each rank should keep its own, or to True"},
      {" = false", "=False"},
      {"with the option scalars", R"(with scalars="mean" or scalars="sum")"},
      {"with gather_with_gradient or sum_with_gradient",
       "with lockstep.group.gather_with_gradient or sum_with_gradient"},
      {"lockstep::gather_with_gradient", "lockstep.group.gather_with_gradient"},
      {"lockstep::sum_with_gradient", "lockstep.group.sum_with_gradient"},
      {"Call synchronize_batch_norm", "Call lockstep.synchronize_batch_norm"},
      {"has ended. Keep it alive until backward is over",
       "has ended, or another wrapper has taken some of its parameters. Keep it alive until "
       "backward is over, and wrap models that share parameters as one module"},
      {"Make two calls of run: one", "Split the model in two: one"},
      {"lockstep's AdamW or SGD", "lockstep.AdamW"},

      {"Use LibTorch's own loader, give", "Set PYTHONHASHSEED, as lockstep-run does. Give"},
      {"Threads that draw from one generator have no fixed order of draws, so a dataset that "
       "augments needs a single worker, or a generator that it seeds for each sample.",
       "A generator of your own, such as NumPy's default_rng() or that of an augmentation library, "
       "needs a seed."},
      {"lockstep::make_data_loader or share_of", "lockstep.DataLoader"},
      {"make_data_loader", "lockstep.DataLoader"},

      {", which for a wrapped layer means a call as an AsBlock<Layer>", ""},
      {"Read it with lockstep::whole_parameter, write it with set_data or lockstep::nn::fill",
       "Read it with state_dict, write it with load_state_dict, step it with lockstep.AdamW"},
      {"lockstep::whole_parameter", "state_dict"},
      {"lockstep::save_weights", "save_pretrained"},
      {"Derive them from lockstep::nn::Block, or use the sharding optimizer",
       R"(Pass their classes as blocks=[...], or use sharding="optimizer")"},
      {"pass the same tensor to register_parameter under both names",
       "assign the same Parameter to both"},

      {"torch::autograd::grad", "torch.autograd.grad"},
      {"torch::", "torch."},
      {"lockstep::", "lockstep."},
  };
}

}  // namespace lockstep::python
