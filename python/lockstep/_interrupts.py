"""Ctrl-C raises KeyboardInterrupt on all ranks at the start of the same forward.

So a script that catches it can still save or evaluate its model. If no forward comes in time, as
while the script prepares its data, each rank raises it where it is.
"""

import os
import signal
import threading
import time

from . import _C
from ._group import group

_count = 0
_agreement: _C.Agreement | None = None
_deadline = 0.0
_last_forward: float | None = None
_between_forwards = 0.0


def take_launchers_signal() -> None:
    """lockstep-run passes Ctrl-C on as SIGUSR1, to each rank and all that it has started."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGINT))
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN))
        # A shell starts a background job with SIGINT ignored.
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupt_all_ranks_together() -> None:
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        signal.signal(signal.SIGINT, _ask)
        os.register_at_fork(after_in_child=_leave_job)


def before_forward() -> None:
    global _agreement, _last_forward, _between_forwards
    now = time.monotonic()
    # Some forwards of a step follow one another closely, so a long gap is forgotten only slowly.
    _between_forwards = max(0.9 * _between_forwards, now - (_last_forward or now))
    _last_forward = now
    if _agreement:
        _agreement = None
        raise KeyboardInterrupt


def _leave_job() -> None:
    global _last_forward
    _last_forward = None


def _ask(*_: object) -> None:
    global _agreement, _count, _deadline
    if _last_forward is None:
        raise KeyboardInterrupt
    if _agreement is not None:
        if time.monotonic() < _deadline:
            return
        _agreement = None
        raise KeyboardInterrupt
    _count += 1
    asked = _agreement = _C.Agreement(group._native, f"interrupt {_count}")
    patience = min(2 + 3 * _between_forwards, 60)
    _deadline = time.monotonic() + patience

    def give_up(main: int = threading.get_ident()) -> None:
        if _agreement is asked:
            signal.pthread_kill(main, signal.SIGINT)

    timer = threading.Timer(patience, give_up)
    timer.daemon = True
    timer.start()
