import gc

import lockstep
import pytest
import torch


@pytest.fixture(autouse=True)
def same_start():
    gc.collect()
    torch.manual_seed(0)


@pytest.fixture
def folder(tmp_path):
    """Rank 0's, on all ranks."""
    yield lockstep.group.all_gather_object(tmp_path)[0]
    lockstep.group.barrier()
