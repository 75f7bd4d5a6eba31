"""Silences a rank other than 0, apart from its warnings and errors."""

import functools
import importlib.abc
import importlib.machinery
import logging
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


def leave_to_rank_zero() -> None:
    sys.stdout.flush()
    nowhere = open(os.devnull, "w")  # noqa: SIM115 (it stays open for the progress bars)
    os.dup2(nowhere.fileno(), 1)
    logging.disable(logging.INFO)

    open_log = logging.FileHandler._open

    def append_to_log(handler: logging.FileHandler) -> Any:
        handler.mode = "a"  # Otherwise this rank could write over rank 0's lines.
        return open_log(handler)

    logging.FileHandler._open = append_to_log  # type: ignore[method-assign, assignment]

    def hide_bars(module: ModuleType) -> None:
        stock = module.tqdm.__init__

        @functools.wraps(stock)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs | {"file": nowhere})

        module.tqdm.__init__ = init

    def drop_events(module: ModuleType) -> None:
        vars(module)["EventFileWriter"] = _NoEventFile

    changes: dict[str, Callable[[ModuleType], None]] = {
        "tqdm.std": hide_bars,
        "tensorboardX.writer": drop_events,
        "torch.utils.tensorboard.writer": drop_events,
    }
    for name in changes.keys() & sys.modules.keys():
        changes.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(changes))


class _NoEventFile:
    def __init__(self, logdir: str, *args: object, **kwargs: object) -> None:
        self._logdir = logdir
        os.makedirs(logdir, exist_ok=True)

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: object = None) -> None:
        """Rank 0 writes the same events."""

    flush = close = reopen = add_event


class _AfterImport(importlib.abc.MetaPathFinder):
    """Changes some modules if the script ever imports them, which may take seconds."""

    def __init__(self, changes: dict[str, Callable[[ModuleType], None]]) -> None:
        self._changes = changes

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        change = self._changes.get(name)
        spec = importlib.machinery.PathFinder.find_spec(name, path) if change else None
        if change and spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                change(module)

            vars(spec.loader)["exec_module"] = execute_and_change
        return spec
