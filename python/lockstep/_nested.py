"""Takes the arguments and the result of a forward apart into tensors, and puts them together."""

import copy
import dataclasses
import enum
import zlib
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NoReturn

import numpy
import torch
from torch.nn.utils.rnn import PackedSequence

_NUMBERS = (int, float, numpy.integer, numpy.floating)
_PLAIN = (*_NUMBERS, type(None), str, enum.Enum, torch.dtype, torch.device)


def map_children(
    function: Callable[[Any], Any], value: Any, otherwise: Callable[[Any], Any] | None = None
) -> Any:
    """A container of the same type, with `function` applied to all that is directly in it."""
    kind = type(value)
    if kind is dict:
        return {key: function(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [function(each) for each in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, each in value.items():
            mapping[key] = function(each)
        return mapping
    if dataclasses.is_dataclass(kind):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, function(getattr(value, field.name)))
        return record
    return otherwise(value) if otherwise else value


def map_tensors(
    function: Callable[[torch.Tensor], Any],
    value: Any,
    otherwise: Callable[[Any], Any] | None = None,
) -> Any:
    """Replaces the tensors at any depth. `otherwise` gets all else that is no container."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return map_children(lambda each: map_tensors(function, each, otherwise), value, otherwise)


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """A copy of the value with other tensors, in the order of `Leaves.tensors`."""
    rest = iter(tensors)
    return map_tensors(lambda _: next(rest), value)


class Leaves:
    """What the ranks split, join or compare of a value."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[float] = []
        self.lengths_of_lists: list[int] = []
        # These include the lists of tensors.
        self.lengths_of_all_lists: list[int] = []
        # Whether it has sequences of several lengths, whose first dimension is no batch.
        self.is_ragged = False
        self._add(value)

    def _add(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors_before = len(self.tensors)
            for each in value:
                self._add(each)
            if len(self.tensors) == tensors_before:
                self.lengths_of_lists.append(len(value))
            if isinstance(value, list):
                self.lengths_of_all_lists.append(len(value))
                lengths = {each.shape[:1] for each in value if isinstance(each, torch.Tensor)}
                self.is_ragged |= len(lengths) > 1
            self.is_ragged |= isinstance(value, PackedSequence)
        elif isinstance(value, dict | MutableMapping):
            for each in value.values():
                self._add(each)
        elif isinstance(value, _NUMBERS):
            self.numbers.append(float(value))
        elif isinstance(value, str):
            self.numbers.append(zlib.crc32(value.encode(errors="surrogatepass")))
        elif isinstance(value, numpy.ndarray):
            self.lengths_of_lists.extend(value.shape[:1])
        elif dataclasses.is_dataclass(type(value)):
            for field in dataclasses.fields(value):
                self._add(getattr(value, field.name))


def joined(result: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """`with_tensors` for a result. An object that may hide one rank's rows is taken out of use."""
    rest = iter(tensors)
    return map_tensors(
        lambda _: next(rest),
        result,
        lambda leaf: leaf if isinstance(leaf, _PLAIN) else _NotJoined(type(leaf).__name__),
    )


class _NotJoined:
    """Stands for such an object. Many go unused, like the key-value cache of a language model."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"DataParallel cannot join the ranks' {self._kind} objects. Return tensors with the "
            "batch as their first dimension, or call model.module to compute the whole batch."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __array__ = __bool__ = __call__ = __getitem__ = __iter__ = __len__ = _refuse
