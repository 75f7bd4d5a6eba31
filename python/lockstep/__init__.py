"""Data-parallel training for PyTorch, with one process for each GPU.

    model = lockstep.DataParallel(model)    # and start the script with lockstep-run

Importing this package joins the job that the launcher has started.
"""

import torch

from ._build import TORCH as _BUILT_FOR
from ._build import VERSION as __version__

# PyTorch's C++ interface changes with every release, and differs between its CPU and CUDA builds.
if str(torch.__version__) != _BUILT_FOR:
    raise ImportError(
        f"lockstep was built for torch {_BUILT_FOR}, but this is torch {torch.__version__}. "
        f"Install torch {_BUILT_FOR}, or build lockstep again: repeat its pip install with "
        "--force-reinstall --no-deps --no-cache-dir."
    )

from . import _process
from ._batch_norm import synchronize_batch_norm
from ._checkpoints import Checkpoints
from ._data_parallel import DataParallel
from ._distributed import DistributedDataParallel
from ._group import group
from ._loader import DataLoader
from ._optim import AdamW
from ._scan import selective_scan_fn, vmamba_selective_scan_fn

__all__ = [
    "AdamW",
    "Checkpoints",
    "DataLoader",
    "DataParallel",
    "DistributedDataParallel",
    "__version__",
    "group",
    "selective_scan_fn",
    "synchronize_batch_norm",
    "vmamba_selective_scan_fn",
]

_process.set_up()
