"""VM-UNet in plain PyTorch, with the published tensor names."""

import math
from collections.abc import Sequence

import peer_models
import torch
from torch import Tensor, nn
from torch.nn import functional as F

if torch.cuda.device_count():
    from peer_mamba import scan_four_routes


class VanillaSS2D(nn.Module):
    """On the CPU, only the recurrence itself is a loop."""

    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.sizes = [rank, states, states]
        self.x_proj_weight = nn.Parameter(torch.randn(4, sum(self.sizes), inner) / inner**0.5)
        self.dt_projs_weight = nn.Parameter(torch.randn(4, inner, rank) / rank**0.5)
        self.dt_projs_bias = nn.Parameter(torch.rand(4, inner) - 3)
        self.A_logs = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(4 * inner, 1))
        self.Ds = nn.Parameter(torch.ones(4 * inner))
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        self.conv2d = peer_models.LastConv(inner, inner, 3, padding=1, groups=inner)
        self.out_norm = nn.LayerNorm(inner)
        self.out_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        v, gate = self.in_proj(x).chunk(2, -1)
        v = F.silu(self.conv2d(v))
        if v.is_cuda:
            merged = scan_four_routes(v, self)
            return self.out_proj(self.out_norm(merged) * F.silu(gate))
        # [route, step, batch, channel]
        u = torch.stack([v.permute(*order, 0, 3).flatten(0, 1) for order in ((1, 2), (2, 1))])
        u = torch.cat([u, u.flip(1)])
        s, b, c = (u @ self.x_proj_weight.mT[:, None]).split(self.sizes, -1)
        d = F.softplus(s @ self.dt_projs_weight.mT[:, None] + self.dt_projs_bias[:, None, None])
        a = -self.A_logs.exp().view(4, 1, -1, self.sizes[1])
        y = scan(d, d * u, a, b, c) + self.Ds.view(4, 1, 1, -1) * u
        rows, columns = y[:2] + y[2:].flip(1)
        columns = columns.view(width, height, batch, -1).transpose(0, 1)
        merged = (rows.view(height, width, batch, -1) + columns).permute(2, 0, 1, 3)
        return self.out_proj(self.out_norm(merged) * F.silu(gate))


@torch.compiler.disable
def scan(deltas: Tensor, drives: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """A step's states stay in the cache. That is faster than making the decays of all at once."""
    h = a.new_zeros(())
    outputs = []
    steps = (
        x.unbind(1) for x in (deltas[..., None], drives[..., None], b[..., None, :], c[..., None])
    )
    for delta, drive, into, out_of in zip(*steps, strict=True):
        h = torch.addcmul(drive * into, (delta * a).exp(), h)
        outputs.append(h @ out_of)
    return torch.stack(outputs, 1).squeeze(-1)


class Block(nn.Module):
    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        self.ln_1, self.self_attention = nn.LayerNorm(width), VanillaSS2D(width, states)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.self_attention(self.ln_1(x))


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        corners = [x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.reduction(self.norm(torch.cat(corners, -1)))


class PatchExpansion(nn.Module):
    def __init__(self, width: int, out: int, factor: int) -> None:
        super().__init__()
        self.expand, self.norm = nn.Linear(width, factor**2 * out, bias=False), nn.LayerNorm(out)
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        cells = self.expand(x).view(batch, height, width, self.factor, self.factor, -1)
        shape = (batch, height * self.factor, width * self.factor, -1)
        return self.norm(cells.transpose(2, 3).reshape(shape))


class VmUnet(nn.Module):
    def __init__(
        self,
        width: int = 96,
        depths: Sequence[int] = (2, 2, 2, 2),
        decoder_depths: Sequence[int] = (2, 2, 2, 1),
        d_state: int = 16,
        num_classes: int = 1,
    ) -> None:
        super().__init__()

        def blocks(channels: int, depth: int) -> nn.Module:
            return nn.Sequential(*(Block(channels, d_state) for _ in range(depth)))

        net = self.vmunet = nn.Module()
        first = peer_models.LastConv(3, width, 4, 4)
        net.patch_embed = peer_models.chain({"proj": first, "norm": nn.LayerNorm(width)})
        net.layers, net.layers_up = nn.ModuleList(), nn.ModuleList()
        for stage, (depth, up_depth) in enumerate(zip(depths, decoder_depths, strict=True)):
            down, up = width << stage, width << (len(depths) - 1 - stage)
            merge = {"downsample": PatchMerging(down)} if stage + 1 < len(depths) else {}
            expand = {"upsample": PatchExpansion(2 * up, up, 2)} if stage else {}
            net.layers.append(peer_models.chain({"blocks": blocks(down, depth), **merge}))
            net.layers_up.append(peer_models.chain({**expand, "blocks": blocks(up, up_depth)}))
        net.final_up = PatchExpansion(width, width // 4, 4)
        net.final_conv = peer_models.LastConv(width // 4, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        net, skips = self.vmunet, []
        x = net.patch_embed(images.permute(0, 2, 3, 1))
        for layer in net.layers:
            skips.append(x)
            x = layer(x)
        for stage, layer in enumerate(net.layers_up):
            x = layer(x + skips[-stage] if stage else x)
        return net.final_conv(net.final_up(x)).permute(0, 3, 1, 2)
