"""Checkpoints that each rank writes its part of, and that open on any number of ranks."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn

from . import _C
from ._data_parallel import DataParallel
from ._group import group, random_state, seed_like_torch, set_random_state
from ._layers import make_layers
from ._loader import DataLoader
from ._optim import AdamW
from ._wrapper import Wrapper


class Checkpoints:
    """Saves and restores the objects that it is given by name, and the random state.

        checkpoints = lockstep.Checkpoints("runs/mine", model=model, optimizer=optimizer)
        step = checkpoints.resume() or 0

    Those are models, optimizers, lockstep's loaders, and anything with a `state_dict` that is the
    same on all ranks. The newest `keep` checkpoints stay. All of its methods are collective.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int = 3, **objects: Any) -> None:
        torch.serialization.add_safe_globals(_NUMPY_SCALARS)
        self._state = _State(objects)
        self._native = _C.Checkpoints(group._native, os.fspath(folder), keep, self._state.transfer)

    def resume(self) -> int | None:
        """Loads the newest whole checkpoint and returns its step, if there is one."""
        self._state.attach()
        step = self._native.resume()
        if step is not None:
            self._state.restore_random()
        return step

    def save(self, step: int) -> None:
        """Takes a copy, and writes it in the background."""
        self._state.attach()
        self._state.random = group.all_gather_object(_plain_random_state())
        self._native.save(step)

    def wait(self) -> None:
        """Returns once the last save is on the disk."""
        self._native.wait()


def _plain_random_state() -> Any:
    python_state, (kind, keys, *rest) = random_state()
    return python_state, (kind, keys.tolist(), *rest)


class _State:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "load_state_dict") or isinstance(each, DataLoader)):
                raise TypeError(
                    f"{name} is a {type(each).__name__}, which has no load_state_dict. To save a "
                    "loader's position, use lockstep.DataLoader."
                )
        # An optimizer's state is filed under the names of its model's parameters.
        self._objects = sorted(objects.items(), key=lambda item: not isinstance(item[1], nn.Module))
        self.random: list[Any] = []

    def attach(self) -> None:
        for _, each in self._objects:
            if isinstance(each, DataParallel) and not group._is_alone:
                each._attach()

    def transfer(self, archive: _C.Archive) -> None:
        for name, each in self._objects:
            if isinstance(each, nn.Module):
                model = each.module if isinstance(each, Wrapper) else each
                archive.model(name, make_layers(model)[model])
                for path, module in model.named_modules():
                    if type(module).get_extra_state is not nn.Module.get_extra_state:
                        key = f"{name}.{path}._extra_state"
                        _transfer_state(
                            archive, key, module.get_extra_state, module.set_extra_state
                        )
            elif isinstance(each, DataLoader):
                archive.loader(name, each._position)
            elif isinstance(each, AdamW):
                _transfer_state(archive, f"{name}.groups", each._saved_groups, each._load_groups)
                archive.optimizer(name, each._configured())
            else:
                _transfer_state(archive, name, each.state_dict, each.load_state_dict)
        _transfer_state(archive, ".random", lambda: self.random, partial(setattr, self, "random"))

    def restore_random(self) -> None:
        are_alike = all(each == self.random[0] for each in self.random)
        shares = any(isinstance(each, DataParallel) for _, each in self._objects)
        if len(self.random) == group.size and not shares:
            set_random_state(self.random[group.rank])
        elif shares or (are_alike and len(set(group.all_gather_object(torch.initial_seed()))) == 1):
            set_random_state(self.random[0])
        else:
            seed_like_torch()


# A schedule that is written with NumPy makes the rates its scalars.
_NUMPY_SCALARS = [
    numpy.dtype,
    numpy.float64().__reduce__()[0],
    *{type(numpy.dtype(code)) for code in "?ilefd"},
]


def _transfer_state(
    archive: _C.Archive, name: str, get: Callable[[], Any], put: Callable[[Any], object]
) -> None:
    if archive.loading:
        stored = io.BytesIO(archive.bytes(name, b""))
        put(torch.load(stored, map_location="cpu", weights_only=True))
        return
    stored = io.BytesIO()
    if group.rank == 0:
        torch.save(get(), stored)
        # Loading runs no code, so what it would refuse is refused while the run is still there.
        stored.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(stored):
            raise TypeError(
                f"the state of {name} holds {', '.join(unsafe)}, which a resume would not load. "
                "Use plain values, or allow those with torch.serialization.add_safe_globals."
            )
    archive.bytes(name, stored.getvalue())
