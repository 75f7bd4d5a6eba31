"""A share of each batch for every rank."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from . import _C, _interrupts, _trainer
from ._attachment import Options, Sharding
from ._group import group
from ._layers import Blocks
from ._weights import Weights
from ._wrapper import Device, Wrapper, to_device


class DistributedDataParallel(Wrapper, nn.parallel.DistributedDataParallel):
    """Each rank passes its own share of the batch, and backward averages the gradients.

    It takes the arguments of PyTorch's class. Unused parameters need no option, so
    `find_unused_parameters`, `static_graph` and the other hints have no effect.
    """

    _kind = _C.DistributedDataParallel

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: object = None,
        device_mesh: object = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: object = None,
        *,
        sharding: Sharding = "none",
        blocks: Blocks | None = None,
        weights: Weights | None = None,
        sync_batch_norm: bool = True,
        compression: torch.dtype | None = None,
    ) -> None:
        if process_group is not None and process_group.size() != group.size or device_mesh:
            raise ValueError("lockstep has one group of all ranks. Pass no process_group or mesh.")
        if mixed_precision is not None:
            raise ValueError(
                "lockstep has no mixed_precision. Use autocast, and compression=torch.bfloat16."
            )
        if getattr(module, "_ddp_params_and_buffers_to_ignore", None):
            raise ValueError(
                "lockstep cannot ignore some parameters. Freeze them, or wrap only the other "
                "modules. For buffers, pass broadcast_buffers=False."
            )
        self._wrap(
            module,
            Options(
                sharding, blocks, sync_batch_norm, broadcast_buffers, bucket_cap_mb, compression
            ),
        )
        self.device, self.device_ids, self.output_device = group.device, device_ids, output_device
        self.dim, self.process_group = dim, process_group
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.broadcast_buffers = broadcast_buffers is not False
        self._attach(weights)

    train = nn.Module.train

    @torch.compiler.disable(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._begin(args, kwargs)
        return self.module(*args, **kwargs)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _interrupts.before_forward()
        # Attaching is collective, and one rank alone may evaluate a copy.
        if (self.training or torch.is_grad_enabled()) and not self._is_bystander():
            self._attach()
        return to_device((args, kwargs), self.device) if self.device_ids else (args, kwargs)

    def prepare_trainer(self, trainer: Any) -> None:
        """Has a Trainer of transformers or TRL, which has `self.module`, train through this."""
        _trainer.prepare(self, trainer)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_group": None}

    def _set_static_graph(self) -> None:
        """Scripts call this so that DDP takes a weight that is used twice. lockstep always does."""
        self.static_graph = True

    def register_comm_hook(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "lockstep has no hooks for communication. To halve the traffic, pass "
            "compression=torch.bfloat16."
        )

    _register_buffer_comm_hook = _register_builtin_comm_hook = register_comm_hook

    def join(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "lockstep has no join. Use lockstep.DataLoader, which gives all ranks as many batches. "
            "Or loop `while lockstep.group.any(has_batch):`, and let an idle rank call "
            "model.backward_mean(None, 0)."
        )

    join_hook = join
