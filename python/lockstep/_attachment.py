"""A model with the library attached to it."""

import gc
import os
import warnings
import weakref
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from . import _C, _autograd, _batch_norm, _layers
from ._group import following_torchs_seed, group, member
from ._weights import Weights, weights_for

Sharding = Literal["none", "optimizer", "full"]
Scalars = Literal["same", "mean", "sum"]


@dataclass(frozen=True)
class Options:
    sharding: Sharding
    blocks: _layers.Blocks | None
    sync_batch_norm: bool
    broadcast_buffers: bool | None
    bucket_cap_mb: float | None
    compression: torch.dtype | None
    dim: int = 0
    scalars: Scalars = "same"

    def __post_init__(self) -> None:
        self.native()
        if self.blocks is not None and self.sharding != "full":
            raise ValueError('blocks are the units of full sharding. Add sharding="full".')

    def native(self) -> _C.Options:
        options = _C.Options()
        options.sharding = member(_C.Sharding, "sharding", self.sharding)
        options.scalars = member(_C.Scalars, "scalars", self.scalars)
        options.sync_batch_norm = self.sync_batch_norm
        options.broadcast_buffers = self.broadcast_buffers
        options.compression = self.compression
        options.dim = self.dim
        if self.bucket_cap_mb is not None:
            options.bucket_bytes = max(int(self.bucket_cap_mb * 2**20), 1)
        return options


class Attachment:
    """Making one is collective. It takes the model over from any earlier one that can end."""

    def __init__(
        self,
        kind: type[_C.DistributedDataParallel],
        model: nn.Module,
        options: Options,
        weights: Weights | None,
    ) -> None:
        _make_way_for(model)
        _warn_of_chosen_gpus()
        blocks = _layers.find_blocks(model, options.blocks) if options.sharding == "full" else []
        values = weights_for(model, weights, may_move=options.sharding != "none")
        if options.sync_batch_norm and group.size > 1:
            _batch_norm.prepare(model)
        layers = _layers.make_layers(model, blocks)
        _autograd.install(before_backward=_refresh_all)
        with following_torchs_seed():
            self.engine: _C.DistributedDataParallel | None = kind(
                group._native, layers[model], options.native(), values
            )
        for block in blocks:
            _layers.shard_calls(block, layers[block])
        self.root = layers[model]
        self.modules = {id(each) for each in layers}
        self.parameters = {id(each) for each in model.parameters()}
        # Sharded weights and an optimizer's state cannot move to another attachment.
        self.is_permanent = options.sharding != "none"
        _alive.add(self)

    def is_current(self) -> bool:
        """False if the model has been moved, cast or rebuilt, and can be attached anew."""
        return self.engine is not None and (self.root.refresh() or self.is_permanent)

    def end(self) -> None:
        self.engine = None
        _alive.discard(self)


_alive: weakref.WeakSet[Attachment] = weakref.WeakSet()


def is_inside_attached_model(module: nn.Module) -> bool:
    return any(id(module) in each.modules for each in _alive)


def detach_all() -> None:
    for each in list(_alive):
        each.end()


def _refresh_all() -> None:
    """A forward may have assigned new tensors to buffers."""
    for each in _alive:
        each.root.refresh()


def _make_way_for(model: nn.Module) -> None:
    own = {id(each) for each in model.parameters()}
    for earlier in [
        each for each in _alive if not (each.is_permanent or own.isdisjoint(each.parameters))
    ]:
        earlier.end()
    if _alive:
        # The ranks must agree on which models are attached, whenever their collectors last ran.
        gc.collect()


def _warn_of_chosen_gpus() -> None:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if group.device.type == "cuda" and group.rank == 0 and chosen != group._visible_gpus:
        warnings.warn(
            f"the script has set CUDA_VISIBLE_DEVICES to {chosen!r} after the ranks took their "
            "GPUs, which has no effect. Set it before lockstep-run.",
            stacklevel=1,
        )
