"""The benchmark's models in Python PyTorch, with the tensor names of lockstep's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if torch.cuda.device_count():
    from peer_mamba import scan_four_routes


class Mlp(nn.Module):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = F.gelu(layer(x))
        return self.layers[-1](x)


class LastConv(nn.Conv2d):
    """On [batch, H, W, channels], which is channels-last to the convolution."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def recurrence(decays: Tensor, drives: Tensor) -> Tensor:
    h = drives.new_zeros(())
    states = []
    for decay, drive in zip(decays.unbind(1), drives.unbind(1), strict=True):
        h = torch.addcmul(drive, decay, h)
        states.append(h)
    return torch.stack(states, 1)


def cross_scan(*inputs: Tensor) -> Tensor:
    return torch.ops.lockstep.cross_scan(*inputs)


class SS2D(nn.Module):
    """With a state of size 1. On the CPU, only the recurrence itself is a loop."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rank = math.ceil(width / 16)
        self.x_proj_weight = nn.Parameter(torch.randn(4, self.rank + 2, width) / width**0.5)
        self.dt_projs_weight = nn.Parameter(torch.randn(4, width, self.rank) / self.rank**0.5)
        self.dt_projs_bias = nn.Parameter(torch.full((4, width), -4.0))
        self.A_logs = nn.Parameter(torch.zeros(4 * width, 1))
        self.Ds = nn.Parameter(torch.ones(4 * width))
        self.in_proj = nn.Linear(width, width, bias=False)
        self.conv2d = LastConv(width, width, 3, padding=1, groups=width, bias=False)
        self.out_norm = nn.LayerNorm(width)
        self.out_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        v = F.silu(self.conv2d(self.in_proj(x)))
        if v.is_cuda:
            return self.out_proj(self.out_norm(scan_four_routes(v, self)))
        # [route, step, batch, channel]
        u = torch.stack([v.permute(*order, 0, 3).flatten(0, 1) for order in ((1, 2), (2, 1))])
        u = torch.cat([u, u.flip(1)])
        s, b, c = (u @ self.x_proj_weight.mT[:, None]).split([self.rank, 1, 1], -1)
        d = F.softplus(s @ self.dt_projs_weight.mT[:, None] + self.dt_projs_bias[:, None, None])
        decays = (d * -self.A_logs.exp().view(4, 1, 1, -1)).exp()
        y = recurrence(decays, d * b * u) * c + self.Ds.view(4, 1, 1, -1) * u
        rows, columns = y[:2] + y[2:].flip(1)
        columns = columns.view(width, height, batch, channels).transpose(0, 1)
        merged = rows.view(height, width, batch, channels) + columns
        return self.out_proj(self.out_norm(merged.permute(2, 0, 1, 3)))


class SS2DWithKernel(SS2D):
    """The same on lockstep's scan."""

    def forward(self, x: Tensor) -> Tensor:
        u = F.silu(self.conv2d(self.in_proj(x)))
        projected = F.linear(u, self.x_proj_weight.flatten(0, 1)).unflatten(3, (4, -1))
        s, b, c = projected.movedim(3, 0).split([self.rank, 1, 1], -1)
        delta = torch.bmm(s.flatten(1, 3), self.dt_projs_weight.mT).unflatten(1, u.shape[:3])
        y = cross_scan(u, delta, -self.A_logs.exp(), b, c, self.Ds, self.dt_projs_bias.flatten())
        return self.out_proj(self.out_norm(y))


def keep_scans_out_of_graphs() -> None:
    """torch.compile would unroll the loop's 3,136 steps, and cannot look into the kernel."""
    for function in (recurrence, cross_scan):
        globals()[function.__name__] = torch.compiler.disable(function)


class Block(nn.Module):
    def __init__(self, width: int, op: type[SS2D]) -> None:
        super().__init__()
        self.norm, self.op, self.norm2 = nn.LayerNorm(width), op(width), nn.LayerNorm(width)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.op(self.norm(x))
        return x + self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(x))))


def chain(layers: Mapping[Any, nn.Module]) -> nn.Module:
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(str(name), layer)
    return sequence


class VMambaTiny(nn.Module):
    def __init__(self, op: type[SS2D]) -> None:
        super().__init__()
        first, second = LastConv(3, 48, 3, 2, 1), LastConv(48, 96, 3, 2, 1)
        self.patch_embed = chain(
            {0: first, 2: nn.LayerNorm(48), 4: nn.GELU(), 5: second, 7: nn.LayerNorm(96)}
        )
        self.layers = nn.Sequential()
        for width, depth in [(96, 2), (192, 2), (384, 8), (768, 2)]:
            stage = chain({"blocks": nn.Sequential(*(Block(width, op) for _ in range(depth)))})
            if width < 768:
                stage.downsample = chain(
                    {1: LastConv(width, 2 * width, 3, 2, 1), 3: nn.LayerNorm(2 * width)}
                )
            self.layers.append(stage)
        self.classifier = nn.ModuleDict({"norm": nn.LayerNorm(768), "head": nn.Linear(768, 1000)})

    def forward(self, images: Tensor) -> Tensor:
        x = self.layers(self.patch_embed(images.permute(0, 2, 3, 1).contiguous()))
        return self.classifier.head(self.classifier.norm(x).mean((1, 2)))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if channels != 4 * width:
            self.downsample.append(nn.Conv2d(channels, 4 * width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def resnet50() -> nn.Module:
    """torchvision's, which a GPU machine may lack."""
    layers: dict[int | str, nn.Module] = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for stage, depth in enumerate([3, 4, 6, 3]):
        width = 64 << stage
        first = Bottleneck(2 * width, width, 2) if stage else Bottleneck(64, 64, 1)
        rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
        layers[f"layer{stage + 1}"] = nn.Sequential(first, *rest)
    layers |= {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(2048, 1000),
    }
    return chain(layers)


def small_transformer() -> nn.Module:
    """It classifies 64 tokens of 32 features."""
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Linear(32, 256), *layers, nn.Flatten(), nn.Linear(64 * 256, 10))


def make_model(name: str) -> nn.Module:
    if name == "transformer":
        return small_transformer()
    if name == "resnet50":
        return resnet50()
    if name == "resnet18":
        import torchvision  # It takes a second, which the other models should not be charged.

        return torchvision.models.resnet18()
    if name == "vm-unet":
        from peer_vm_unet import VmUnet

        return VmUnet(num_classes=10)
    if name.startswith("vmamba"):
        return VMambaTiny(SS2DWithKernel if name == "vmamba-kernel" else SS2D)
    return Mlp(784, 512, 256, 10) if name == "mlp-small" else Mlp(784, 1536, 1536, 1024, 10)
