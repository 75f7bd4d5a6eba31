"""A loader that gives each rank its share of every batch."""

import collections
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
import torch.utils.data as data

from . import _C
from ._group import following_torchs_seed, group, random_state, set_random_state
from ._nested import Leaves, map_children

# So many rows are unlikely to be mistaken for the fields of a batch.
_STAND_INS = 13


class DataLoader:
    """`torch.utils.data.DataLoader` for `DistributedDataParallel`, with no DistributedSampler.

    `batch_size` is over all ranks, so the batches are the same on any number of them. No sample is
    repeated or dropped: the shares of a short batch differ by one, and may have zero rows. Backward
    weighs the ranks by their rows. Making it and iterating over it are collective.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        sampler: Iterable[int] | None = None,
        *,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise ValueError(
                "a stream cannot be shared out. Give each rank its own part through PyTorch's "
                "DataLoader, and loop `while lockstep.group.any(has_batch):`."
            )
        if "batch_sampler" in options or not options.get("in_order", True):
            raise ValueError("lockstep.DataLoader makes the batches itself. Pass it a sampler.")
        if isinstance(sampler, data.DistributedSampler) or (shuffle and sampler is not None):
            raise ValueError(
                "lockstep.DataLoader splits each batch over the ranks itself. Pass either "
                "shuffle=True, or a sampler of the whole dataset."
            )
        self.dataset, self.batch_size, self.sampler = dataset, batch_size, sampler
        self.drop_last, self.num_workers = drop_last, options.get("num_workers", 0)
        self._requests = _Requests()
        self._loader = data.DataLoader(dataset, batch_sampler=self._requests, **options)
        order = None if sampler is None else _Order(sampler)
        with following_torchs_seed():
            self._position = self._requests.position = _C.LoaderPosition(
                group._native,
                len(dataset),
                batch_size,
                shuffle,
                drop_last,
                self.num_workers,
                (order.restart, order.take) if order else None,
                lambda indices: _read_alike(dataset, indices),
            )

    @property
    def epoch(self) -> int:
        """The number of epochs that are over, also before a resume."""
        return self._position.epoch

    def __len__(self) -> int:
        if self.sampler is None:
            return len(self._position)
        whole, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        loop = self._requests.loop = []
        try:
            for batch in self._loader:
                self._position.hand_out()
                yield _without_rows(batch) if self._requests.are_empty.popleft() else batch
                if self._requests.loop is not loop:
                    raise RuntimeError(
                        "another loop over this loader has begun inside this one. Make a second "
                        "lockstep.DataLoader for it."
                    )
            self._position.end_epoch()
        finally:
            loop.clear()


class _Requests:
    """The batch sampler of PyTorch's loader."""

    position: _C.LoaderPosition

    def __init__(self) -> None:
        self.loop: list[_C.Scope] = []
        self.are_empty: collections.deque[bool] = collections.deque()

    def __iter__(self) -> Iterator[list[int]]:
        # This runs after PyTorch's loader has drawn its workers' seed, as a sampler would.
        self.are_empty.clear()
        self.loop.append(self.position.begin_epoch())
        while (indices := self.position.next_request()) is not None:
            self.are_empty.append(not indices)
            # Nothing can be collated from no samples, so an empty share is cut from a batch.
            yield indices or [0] * _STAND_INS


class _Order:
    def __init__(self, sampler: Iterable[int]) -> None:
        self._sampler = sampler
        self._rest: Iterator[int] = iter(())

    def restart(self) -> None:
        self._rest = iter(self._sampler)

    def take(self, count: int) -> list[int]:
        return [int(index) for index in itertools.islice(self._rest, count)]


def _read_alike(dataset: Any, indices: list[int]) -> list[torch.Tensor]:
    """The samples' tensors, with the same augmentation on all ranks."""
    state = random_state()
    random.seed(0)
    numpy.random.seed(0)
    try:
        return Leaves([dataset[index] for index in indices]).tensors
    finally:
        set_random_state(state)


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor | numpy.ndarray):
        dims = [dim for dim, size in enumerate(batch.shape) if size % _STAND_INS == 0]
        return batch[(slice(None),) * dims[0] + (slice(0),)] if dims else batch
    if isinstance(batch, list | tuple) and len(batch) == _STAND_INS:
        return batch[:0]
    return map_children(_without_rows, batch)
