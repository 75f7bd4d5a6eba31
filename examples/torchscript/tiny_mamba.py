"""A Mamba-style image classifier in plain PyTorch, which uses lockstep's scan.

usage: python tiny_mamba.py LIBLOCKSTEP_OPS OUTPUT

It writes the model as TorchScript, for job.yaml to train.
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ScanBlock(nn.Module):
    """Mixes the pixels of a [batch, H, W, channels] map along four routes."""

    def __init__(self, channels: int, state: int = 2) -> None:
        super().__init__()
        self.sizes = [channels, state, state]
        self.norm = nn.LayerNorm(channels)
        self.in_proj = nn.Linear(channels, 2 * channels)
        # Each route has its own step size, and its own way to write and to read the state.
        self.route_proj = nn.Linear(channels, 4 * sum(self.sizes), bias=False)
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(4 * channels, 1))
        self.D = nn.Parameter(torch.ones(4 * channels))
        self.delta_bias = nn.Parameter(torch.full([4 * channels], -2.0))
        self.out_norm = nn.LayerNorm(channels)
        self.out_proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        u, gate = F.silu(self.in_proj(self.norm(x))).chunk(2, -1)
        by_route = self.route_proj(u).unflatten(-1, [4, -1]).movedim(3, 0)
        delta, B, C = by_route.split(self.sizes, -1)
        y = torch.ops.lockstep.cross_scan(
            u, delta, -self.A_log.exp(), B, C, self.D, self.delta_bias
        )
        return x + self.out_proj(self.out_norm(y) * gate)


class TinyMamba(nn.Module):
    def __init__(self, channels: int = 32, classes: int = 10) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, channels, 4, stride=4)
        self.blocks = nn.Sequential(ScanBlock(channels), ScanBlock(channels))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(7 * 7 * channels, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).permute(0, 2, 3, 1)))


if __name__ == "__main__":
    torch.ops.load_library(sys.argv[1])
    torch.manual_seed(0)
    torch.jit.script(TinyMamba()).save(sys.argv[2])
