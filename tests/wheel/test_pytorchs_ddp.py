"""Those of PyTorch's own tests of DDP that need none of its internals, against lockstep's class."""

import sys
from pathlib import Path

import pytest
from jobs import LOCKSTEP_RUN, SIMULATE, run
from scripts import WITH_PACKAGE

ON_THE_CPU = """
    DistributedDataParallelCPU
    DistributedDataParallelCPU_grad_is_view
    ddp_create_graph
    accumulate_gradients_no_sync
    accumulate_gradients_no_sync_grad_is_view
    grads_same_across_ranks_with_no_sync
"""
ON_GPUS = """
    DistributedDataParallel
    ddp_zero_output_features
    DistributedDataParallel_non_default_stream
    DistributedDataParallel_with_amp_and_grad_is_view
    post_localSGD_optimizer_parity
    post_localSGD_optimizer_parity_grad_is_view
    post_localSGD_optimizer_step_reload
    DistributedDataParallel_SyncBatchNorm_Channels_Last
    DistributedDataParallel_SyncBatchNorm
    DistributedDataParallel_SyncBatchNorm_No_Affine
    DistributedDataParallel_SyncBatchNorm_2D_Input
    DistributedDataParallel_SyncBatchNorm_Single_Input_Per_Process
    DistributedDataParallel_SyncBatchNorm_Diff_Input_Sizes_Running_Value
    DistributedDataParallel_SyncBatchNorm_Diff_Input_Sizes_gradient
    DistributedDataParallel_SyncBatchNorm_half
    ddp_shared_grad_acc_unused_params
    ddp_device
    ddp_namedtuple
    compute_bucket_assignment_by_size_sparse_error_without_logger
    verify_model_across_rank_with_logger
    verify_model_across_rank_without_logger
    ddp_model_diff_shape_across_ranks
    ddp_model_diff_num_params_across_ranks
    output_unused_in_loss_tuple_module
    output_unused_in_loss_dict_module
    undefined_grad_parity_unused_parameters
    ddp_static_graph_nested_types
    ddp_returns_tensor_with_no_grad
    ddp_new_tensor_in_fwd
    ddp_new_tensor_in_fwd_static_graph
    static_graph_multi_forward
    stateless_api_with_ddp
    ddp_forward_backward_hook
    ddp_compile_static_graph
    ddp_sink_noclone
"""


@pytest.mark.parametrize(
    ("launcher", "names"),
    [([LOCKSTEP_RUN, "-n", 2], ON_THE_CPU.split()), ([SIMULATE], ON_GPUS.split())],
    ids=["cpu", "gpus"],
)
def test_they_pass(launcher, names, tmp_path):
    script = sys.executable, Path(__file__).with_name("pytorchs_ddp_tests.py")
    env = WITH_PACKAGE | {"CUDA_VISIBLE_DEVICES": ""}
    result = run(*launcher, *script, tmp_path, *(f"test_{name}" for name in names), env=env)
    assert result.out.count("passed test_") == len(names)
