"""Mamba's selective scan, for the CPU and for CUDA, with nothing more to compile."""

import torch
from torch import Tensor

from . import _C  # noqa: F401 (loading it registers the operators)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """In place of mamba_ssm's function of this name. From h = 0, each of the L steps does

        d = delta + delta_bias, or the softplus of that
        h = exp(d·A)·h + d·B·u
        y = (Σ C·h + D·u) · silu(z)

    `u`, `delta` and `z` are [batch, channels, L], and `A` is [channels, N]. `B` and `C` are
    [batch, N, L], or [batch, G, N, L] for G groups of channels. It computes in fp32, and returns y
    in the dtype of `u`. The last state is [batch, channels, N], and has no gradient.
    """
    y, *last = torch.ops.lockstep.selective_scan(
        u, delta, A, B, C, D, delta_bias, delta_softplus, return_last_state
    )
    if z is not None:
        y = y * torch.nn.functional.silu(z.to(y.dtype))
    return (y.to(u.dtype), last[0]) if return_last_state else y.to(u.dtype)


def vmamba_selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
    oflex: bool = True,
    backend: str | None = None,
) -> Tensor:
    """The same scan with VMamba's arguments. `oflex` keeps y in fp32, and `backend` is ignored."""
    (y,) = torch.ops.lockstep.selective_scan(
        u, delta, A, B, C, D, delta_bias, delta_softplus, False
    )
    return y if oflex else y.to(u.dtype)
