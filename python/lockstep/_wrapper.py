"""What the two wrappers of a model have in common."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from . import _C, _transformers
from ._attachment import Attachment, Options, is_inside_attached_model
from ._nested import map_children
from ._weights import Weights

Device: TypeAlias = int | str | torch.device


def to_device(value: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return value
    # A PackedSequence keeps its lengths on the CPU.
    if isinstance(value, Tensor | nn.utils.rnn.PackedSequence):
        return value.to(device, non_blocking=True)
    return map_children(lambda each: to_device(each, device), value)


class Wrapper(nn.Module):
    """A subclass also derives from PyTorch's class of its name, but only for `isinstance`."""

    module: nn.Module
    _kind: ClassVar[type[_C.DistributedDataParallel]]
    _all: ClassVar[weakref.WeakSet["Wrapper"]] = weakref.WeakSet()

    def _wrap(self, module: nn.Module, options: Options) -> None:
        nn.Module.__init__(self)
        self.module, self._options = module, options
        self._attached: Attachment | None = None
        self._unsynchronized: _C.Scope | None = None
        self._syncs = True
        self._all.add(self)

    def _attach(self, weights: Weights | None = None) -> Attachment:
        """Collective the first time, and after the model has been moved, cast or rebuilt."""
        if self._attached is None or not self._attached.is_current():
            self._attached = self._unsynchronized = None
            self._attached = Attachment(self._kind, self.module, self._options, weights)
            self.require_backward_grad_sync = self._syncs
        return self._attached

    def _engine(self) -> Any:
        return self._attach().engine

    def _is_bystander(self) -> bool:
        """Whether this wrapper has nothing to do, as inside a model that is itself wrapped."""
        if self._attached is not None and self._attached.engine is not None:
            return False
        return is_inside_attached_model(self)

    @property
    def require_backward_grad_sync(self) -> bool:
        """False has the effect of `no_sync`."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._syncs = syncs
        engine = self._attached.engine if self._attached else None
        if syncs or engine is None:
            self._unsynchronized = None
        elif self._unsynchronized is None:
            self._unsynchronized = engine.no_sync()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Meanwhile, backward only adds to this rank's gradients."""
        before, self.require_backward_grad_sync = self._syncs, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def backward_mean(
        self, loss: Tensor | None, weight: float | Tensor, retain_graph: bool = False
    ) -> Tensor:
        """Backward of Σ weight · loss / Σ weight, which it returns.

        The sums are over all ranks, and over the micro-batches that went before under `no_sync`.
        `loss` is a mean, and `weight` is what that was divided by, such as a number of tokens. A
        rank without a batch passes None and 0.
        """
        return self._engine().backward_mean(loss, float(weight), retain_graph)

    def check_replicas(self) -> None:
        """Collective. Raises an error that names the parameter if the ranks' weights differ."""
        self._engine().check_replicas()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Collective. Writes what `from_pretrained` loads, one tensor at a time.

        That is the adapter of a PEFT model. A plain module gets only `model.safetensors`.
        """
        _transformers.save_pretrained(self.module, folder)

    def __getstate__(self) -> dict[str, Any]:
        # A copy attaches itself when it is first used.
        return {**self.__dict__, "_attached": None, "_unsynchronized": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._all.add(self)
