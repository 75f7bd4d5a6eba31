"""SS2D's scan on the CUDA kernel of mamba-ssm.

Plain operators lay the map out along the routes, and merge the results. VMamba's newer code has
Triton kernels for that, so the form under torch.compile, which fuses those steps, is fairer.

Run this file to compile that kernel, from the source that `tools/gpu-check bundle` has fetched.
"""

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
SOURCE, COMPILED = ROOT / "build-gpu/kit/selective_scan", ROOT / "build-gpu/peer"
NAME = "selective_scan_cuda"


def compile_kernel() -> None:
    """Only the files for bf16, with the flags of its own setup.py."""
    from torch.utils import cpp_extension

    files = ["selective_scan.cpp", "selective_scan_fwd_bf16.cu", "selective_scan_bwd_bf16_real.cu"]
    types = ["HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS"]
    COMPILED.mkdir(parents=True, exist_ok=True)
    cpp_extension.load(
        NAME,
        [str(SOURCE / name) for name in files],
        extra_cflags=["-O3"],
        extra_cuda_cflags=["-O3", "--use_fast_math", "--expt-extended-lambda"]
        + [f"-U__CUDA_NO_{name}__" for name in types],
        extra_ldflags=["-Wl,-z,lazy"],
        build_directory=str(COMPILED),
    )


@functools.cache
def extension() -> Any:
    if not (COMPILED / f"{NAME}.so").exists():
        raise SystemExit("The peer's scan is not compiled. Run `tools/gpu-check bundle peer`.")
    sys.path.append(str(COMPILED))
    # The functions for other dtypes are missing, which matters only if they are called.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    module = importlib.import_module(NAME)
    sys.setdlopenflags(flags)
    return module


def forward(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    y, states = extension().fwd(u, delta, a, b, c, d, None, bias, True)
    return y, states


def backward(inputs: list[Tensor], states: Tensor, d_y: Tensor) -> list[Tensor]:
    *first, bias = inputs
    return extension().bwd(*first, None, bias, d_y, states, None, None, True, False)


def results_of_forward(u: Tensor, delta: Tensor, a: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    """It saves two numbers for each state, once in 2,048 steps."""
    chunks = (u.size(2) + 2047) // 2048
    return torch.empty_like(delta), a.new_empty(*u.shape[:2], chunks, 2 * a.size(1))


# As operators, so that torch.compile can fuse all that lies around them.
scan = torch.library.custom_op("peer::scan", forward, mutates_args=())
scan_backward = torch.library.custom_op("peer::scan_backward", backward, mutates_args=())
scan.register_fake(results_of_forward)
scan_backward.register_fake(lambda inputs, *_: [torch.empty_like(x) for x in inputs])
scan.register_autograd(
    lambda ctx, d_y, _: tuple(
        scan_backward(list(ctx.saved_tensors[:-1]), ctx.saved_tensors[-1], d_y.contiguous())
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
)


def scan_four_routes(v: Tensor, op: Any) -> Tensor:
    """Of [batch, H, W, channels] in bf16, with the parameters of the SS2D `op`."""
    batch, height, width, _ = v.shape
    rank, states = op.dt_projs_weight.size(2), op.A_logs.size(1)
    # [batch, route, channel, step]
    u = torch.stack([v.permute(0, 3, *order).flatten(2) for order in ((1, 2), (2, 1))], 1)
    u = torch.cat([u, u.flip(3)], 1)
    s, b, c = (op.x_proj_weight @ u).split([rank, states, states], 2)
    inputs = [u.flatten(1, 2), (op.dt_projs_weight @ s).flatten(1, 2), -op.A_logs.exp(), b, c]
    y = scan(*(x.contiguous() for x in inputs), op.Ds, op.dt_projs_bias.flatten())[0].view_as(u)
    rows, columns = (y[:, :2] + y[:, 2:].flip(3)).unbind(1)
    columns = columns.view(batch, -1, width, height).transpose(2, 3)
    return (rows.view(batch, -1, height, width) + columns).permute(0, 2, 3, 1)


if __name__ == "__main__":
    sys.setdlopenflags(os.RTLD_LAZY)
    compile_kernel()
