"""One rank of PyTorch's own tests of DDP, from the installed package, with lockstep's class.

usage: pytorchs_ddp_tests.py FOLDER TEST…
"""

import gc
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
backend = "nccl" if torch.cuda.is_available() else "gloo"
os.environ.update(BACKEND=backend, TEMP_DIR=str(folder), GLOO_SOCKET_IFNAME="lo")
# The tests take cuda:1 for rank 1's GPU. Once CUDA has started, lockstep leaves it so.
if backend == "nccl":
    torch.cuda.set_device(rank)
    torch.cuda.init()

import lockstep  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Counted(lockstep.DistributedDataParallel):
    uses = 0

    def __init__(self, *args, **kwargs):
        Counted.uses += 1
        super().__init__(*args, **kwargs)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def _barrier(self, *args, **kwargs):
        lockstep.group.barrier()


torch.nn.parallel.DistributedDataParallel = distributed_test.DistributedDataParallel = Counted
dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
for name in sys.argv[2:]:
    suite, Counted.uses = Suite(name), 0
    suite.rank, suite.file_name = rank, str(folder / f"{name}.store")
    torch.manual_seed(1234)  # as PyTorch's own runner does
    print("running", name, flush=True)
    getattr(Suite, name)(suite)
    assert Counted.uses > 0, "it never made a DistributedDataParallel"
    gc.collect()
    lockstep.group.barrier()
    print("passed", name, flush=True)
dist.destroy_process_group()
