"""The ranks of the job."""

import contextlib
import os
import pickle
import random
import socket
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import numpy
import torch
import torch.distributed as dist

from . import _C

T = TypeVar("T")

# A rank sets this to its rank, the job's size and its device, for the processes that it starts.
PARENT_RANK = "LOCKSTEP_PARENT_RANK"


class Group:
    """All ranks must call the same collectives in the same order, or the job stops and says so."""

    def __init__(self) -> None:
        self._joined: _C.Group | None = None
        self._visible_gpus: str | None = None

    @property
    def rank(self) -> int:
        return self._place()[0]

    @property
    def size(self) -> int:
        return self._place()[1]

    @property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU."""
        return self._place()[2]

    def all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "min", "max"] = "sum") -> None:
        """In place, on a tensor that is on `device`."""
        self._native.all_reduce(tensor, member(_C.Reduce, "op", op))

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> None:
        """In place, on a tensor that is on `device`."""
        self._native.broadcast(tensor, src)

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor. They may differ in their first dimension."""
        return self._native.all_gather(tensor)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, which is pickled."""
        return [pickle.loads(each) for each in self._native.all_gather_bytes(pickle.dumps(value))]

    def gather_with_gradient(self, rows: torch.Tensor) -> torch.Tensor:
        """All ranks' rows in one tensor, through which backward reaches every rank."""
        return self._native.gather_with_gradient(rows)

    def sum_with_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, through which backward reaches every rank."""
        return self._native.sum_with_gradient(tensor)

    def any(self, flag: bool) -> bool:
        return self._native.any(bool(flag))

    def barrier(self) -> None:
        self._native.barrier()

    @contextlib.contextmanager
    def slow_section(self, what: str = "work") -> Iterator[None]:
        """Meanwhile, the other ranks wait for this one without a timeout. Not collective."""
        scope = self._native.slow_section(what)
        try:
            yield
        finally:
            scope.end()

    def _place(self) -> tuple[int, int, torch.device]:
        if self._joined is None and (inherited := os.environ.get(PARENT_RANK)):
            rank, size, device = inherited.split()
            return int(rank), int(size), torch.device(device)
        return self._native.rank, self._native.size, self._native.device

    @property
    def _is_alone(self) -> bool:
        """Unlike `size`, this does not start CUDA in a process that is alone."""
        return self._joined.size == 1 if self._joined else _torch_ranks() == 1

    @property
    def _native(self) -> _C.Group:
        if self._joined is not None:
            return self._joined
        if os.environ.get(PARENT_RANK):
            raise RuntimeError(
                "this process was started by a rank, and is no rank itself. Put the training under "
                '`if __name__ == "__main__":`, or start a job of its own with lockstep-run.'
            )
        if _torch_ranks() > 1:
            _follow_torch_distributed()
        return self._join(own_gpu_first=False)

    def _join(self, own_gpu_first: bool) -> _C.Group:
        joined = self._joined = _C.join(own_gpu_first)
        if joined.size > 1:
            os.environ[PARENT_RANK] = f"{joined.rank} {joined.size} {joined.device}"
        if joined.size > 1 and joined.device.type == "cuda":
            # From here on, PyTorch no longer reads CUDA_VISIBLE_DEVICES to count the GPUs.
            torch.cuda.init()
            torch.cuda.device_count()
            # Scripts for DDP take this for the number of their GPU.
            os.environ["LOCAL_RANK"] = str(joined.device.index)
        self._visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        return joined


def _torch_ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _follow_torch_distributed() -> None:
    """Sets a launcher's variables, for ranks that only torch.distributed knows, as after spawn."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        own = socket.gethostname(), probe.getsockname()[1]
    places = [own] * dist.get_world_size()
    dist.all_gather_object(places, own)
    hosts = [host for host, _ in places]
    os.environ.update(
        RANK=str(dist.get_rank()),
        WORLD_SIZE=str(len(hosts)),
        LOCAL_RANK=str(hosts[: dist.get_rank()].count(own[0])),
        LOCAL_WORLD_SIZE=str(hosts.count(own[0])),
        MASTER_ADDR="127.0.0.1" if len(set(hosts)) == 1 else hosts[0],
        MASTER_PORT=str(places[0][1]),
    )


def member(enum: type[T], argument: str, name: str) -> T:
    """The member of one of the library's enums that a user's string names."""
    members: dict[str, T] = enum.__members__  # type: ignore[attr-defined]
    if name not in members:
        raise ValueError(f"{argument} is {name!r}. Choose one of {', '.join(map(repr, members))}.")
    return members[name]


def random_state() -> Any:
    """The state of Python's and NumPy's generators."""
    return random.getstate(), numpy.random.get_state()


def set_random_state(state: Any) -> None:
    python_state, numpy_state = state
    random.setstate(python_state)
    numpy.random.set_state(numpy_state)


def seed_like_torch() -> None:
    random.seed(torch.initial_seed())
    numpy.random.seed(random.getrandbits(32))


@contextlib.contextmanager
def following_torchs_seed() -> Iterator[None]:
    """If the library gives this rank a seed of its own meanwhile, Python and NumPy get one too."""
    before = torch.initial_seed()
    yield
    if torch.initial_seed() != before:
        seed_like_torch()


group = Group()
