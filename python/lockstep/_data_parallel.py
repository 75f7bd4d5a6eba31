"""One global batch, which every rank has whole."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from . import _C, _interrupts
from ._attachment import Options, Scalars, Sharding
from ._group import group
from ._layers import Blocks
from ._split_call import SplitCall
from ._weights import Weights
from ._wrapper import Device, Wrapper, to_device


class DataParallel(Wrapper, nn.DataParallel):
    """Runs a script that was written for one process on all ranks, with the same result.

    Every rank passes the same batch, computes its own rows, and gets all rows of the outputs. The
    launcher chooses the GPUs, so `device_ids` and `output_device` have no effect. `scalars` says
    whether an output without dimensions is a "mean" or a "sum" over the rows.
    """

    _kind = _C.DataParallel

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        scalars: Scalars = "same",
        sharding: Sharding = "none",
        blocks: Blocks | None = None,
        weights: Weights | None = None,
        sync_batch_norm: bool = True,
        broadcast_buffers: bool | None = None,
        bucket_cap_mb: float | None = None,
        compression: torch.dtype | None = None,
    ) -> None:
        self._wrap(
            module,
            Options(
                sharding,
                blocks,
                sync_batch_norm,
                broadcast_buffers,
                bucket_cap_mb,
                compression,
                dim,
                scalars,
            ),
        )
        self.dim = dim
        self.device_ids = list(device_ids or range(torch.cuda.device_count()))
        self.output_device = output_device
        # Otherwise that waits for the first forward, since scripts move a model after wrapping it.
        if sharding != "none" or weights is not None:
            self._attach(weights)
        if group._is_alone and len(self.device_ids) > 1:
            warnings.warn(
                "this process is alone, so it uses one GPU. Start the script with lockstep-run.",
                stacklevel=2,
            )

    @torch.compiler.disable(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._begin(args, kwargs)
        if isinstance(call, SplitCall):
            return call.run()
        return self.module(*call[0], **call[1])

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_bystander():
            return args, kwargs
        if group._is_alone:
            first = next(self.module.parameters(), None)
            device = group.device if first is None else first.device
            return to_device((args, kwargs), device)
        _interrupts.before_forward()
        attachment = self._attach()
        return SplitCall(self, attachment, *to_device((args, kwargs), group._native.device))
