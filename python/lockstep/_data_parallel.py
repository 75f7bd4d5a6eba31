"""One global batch, which every rank has whole."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _C, _interrupts, _transformers
from ._attachment import Attachment, Options, Scalars, Sharding
from ._group import group
from ._layers import Blocks
from ._nested import Leaves, joined, with_tensors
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
        if isinstance(call, _SplitCall):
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
        return _SplitCall(self, attachment, *to_device((args, kwargs), group._native.device))


_with_tensors = torch.compiler.disable(with_tensors)


class _SplitCall:
    """One forward of a `DataParallel`. Of all that it runs, torch.compile sees only the model."""

    def __init__(
        self,
        wrapper: DataParallel,
        attachment: Attachment,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._module, self._attachment = wrapper.module, attachment
        # A dict, since the tuple of the arguments is no list with an entry for each row.
        self._arguments: dict[str, Any] = {"args": dict(enumerate(args)), "kwargs": kwargs}
        has_loss = torch.is_tensor(kwargs.get("labels")) and wrapper._options.scalars == "same"
        self._divisor = _transformers.loss_divisor(self._module) if has_loss else None
        self._inputs = Leaves(self._arguments)
        self._results: list[Any] = []

    @torch.compiler.disable(recursive=False)
    def run(self) -> Any:
        engine, inputs = self._attachment.engine, self._inputs
        assert isinstance(engine, _C.DataParallel)
        return self._join(
            engine.run_on_rows(inputs.tensors, inputs.numbers, inputs.lengths_of_lists, self._body)
        )

    @torch.compiler.disable(recursive=False)
    def _body(self, rows: list[Tensor]) -> tuple[list[Tensor], list[float]]:
        own = _with_tensors(self._arguments, rows)
        return self._take(self._module(*own["args"].values(), **own["kwargs"]), own["kwargs"])

    @torch.compiler.disable
    def _take(self, result: Any, own: dict[str, Any]) -> tuple[list[Tensor], list[float]]:
        self._attachment.root.refresh()
        if self._divisor and isinstance(result, dict):
            result["loss"] = self._loss_by_row(result["loss"], own)
        self._results.append(result)
        outputs = Leaves(result)
        return outputs.tensors, outputs.numbers

    def _loss_by_row(self, loss: Tensor, own: dict[str, Any]) -> Tensor:
        """transformers' loss is a mean over tokens. These rows sum to this rank's part of it."""
        assert self._divisor
        count, rows = self._divisor(own), len(own["labels"])
        share = count.to(loss.dtype if loss.dtype == torch.double else torch.float) / (
            self._divisor(self._arguments["kwargs"]) * rows
        )
        return (loss.where(count > 0, 0) * share).expand(rows)

    @torch.compiler.disable
    def _join(self, outputs: list[Tensor]) -> Any:
        result = joined(self._results[0], outputs)
        if self._divisor and isinstance(result, dict):
            result["loss"] = result["loss"].sum()
        return result
