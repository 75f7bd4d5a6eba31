"""How a rank ends, and what it tells the user and the other ranks if that is by an error."""

import atexit
import faulthandler
import os
import signal
import sys
import traceback
from types import TracebackType

import torch

from . import _C
from ._attachment import detach_all
from ._group import group

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Messages name the innermost line that is in none of these.
LIBRARY_PATHS = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_STANDARD_LIBRARY, name) for name in sys.stdlib_module_names if name != "site"),
    "<frozen ",
)

_has_failed = False


def finish_at_exit() -> None:
    """The models' last checks run while Python is still whole."""
    own_process = os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() != own_process:
            return
        if _has_failed:
            group._native.close()
        detach_all()
        _C.stop_locating()


def report_to_other_ranks() -> None:
    sys.excepthook = _report
    reading, writing = os.pipe()
    faulthandler.register(signal.SIGRTMIN, writing, all_threads=False)
    _C.locate_this_thread(signal.SIGRTMIN, reading)


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    global _has_failed
    _has_failed = True
    label = f"[rank {group.rank}]"
    # The script's own traceback starts below the frames that have started it.
    while trace and trace.tb_next and trace.tb_frame.f_code.co_filename.startswith(LIBRARY_PATHS):
        trace = trace.tb_next
    whole = "".join(traceback.format_exception(kind, error, trace))
    is_interrupt = isinstance(error, KeyboardInterrupt)
    prints = group.rank == 0 if is_interrupt else getattr(error, "_lockstep_prints_here", None)
    sys.stdout.flush()
    if prints is None:
        # The library prints the last lines, and sends them to the other ranks.
        summary = "".join(traceback.format_exception_only(kind, error))
        sys.stderr.write(f"{label} {whole.removesuffix(summary)}")
        _C.report(summary.rstrip())
    elif prints:
        sys.stderr.write(f"{label} {whole}")
    elif not is_interrupt:
        own = [
            at for at in traceback.extract_tb(trace) if not at.filename.startswith(LIBRARY_PATHS)
        ]
        if own:
            sys.stderr.write(f"{label} stopped at {own[-1].filename}:{own[-1].lineno}.\n")
    if is_interrupt:
        # Otherwise Python would kill itself, which looks like a crash to the launcher.
        sys.exit(128 + signal.SIGINT)
