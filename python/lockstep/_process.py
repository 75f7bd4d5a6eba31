"""What importing the package does to a process, so that a script for one process stays right."""

import os
import signal

import torch

from . import _C, _failures, _files, _interrupts, _output
from ._group import PARENT_RANK, group, random_state, set_random_state


def set_up() -> None:
    _C.set_library_paths(list(_failures.LIBRARY_PATHS))
    _failures.finish_at_exit()
    under_lockstep_run = os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("lockstep-run-")
    if os.environ.get(PARENT_RANK):
        # A loader's worker that was spawned has imported the script again. It is no rank.
        if under_lockstep_run:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        return
    if under_lockstep_run:
        _interrupts.take_launchers_signal()
    if _C.launched_ranks() == 1:
        return
    group._join(own_gpu_first=not torch.cuda.is_initialized())
    # Joining has done the same for PyTorch's generators.
    set_random_state(group.all_gather_object(random_state())[0])
    _failures.report_to_other_ranks()
    _interrupts.interrupt_all_ranks_together()
    _files.let_all_ranks_write()
    if group.rank > 0:
        _output.leave_to_rank_zero()
