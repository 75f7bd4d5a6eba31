"""The losses of segmentation in Python PyTorch, and a UPerNet with transformers' heads."""

import torch
from peer_vm_unet import PatchMerging, VanillaSS2D
from torch import nn
from torch.nn import functional as F


def dice_loss(logits, labels):
    """As published: by image for one class, and over the whole batch for several."""
    kept = (labels != 255).unsqueeze(1)
    if logits.size(1) == 1:
        p, t = (x.flatten(1) for x in (logits.sigmoid(), labels))
        return (1 - (2 * (p * t).sum(1) + 1) / (p.sum(1) + t.sum(1) + 1)).mean()
    p = logits.softmax(1) * kept
    t = F.one_hot(labels.long(), 256)[..., : logits.size(1)].permute(0, 3, 1, 2)
    overlap, sizes = (p * t).sum((0, 2, 3)), (p * p + t).sum((0, 2, 3))
    return (1 - (2 * overlap + 1e-5) / (sizes + 1e-5)).mean()


def segment_loss(logits, labels, dice=0, weights=None):
    if logits.size(1) == 1:
        entropy = F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype))
    else:
        entropy = F.cross_entropy(logits, labels.long(), weights, ignore_index=255)
    return entropy + dice * dice_loss(logits, labels)


class Block(nn.Module):
    def __init__(self, width, states):
        super().__init__()
        self.norm, self.op = nn.LayerNorm(width), VanillaSS2D(width, states)

    def forward(self, x):
        return x + self.op(self.norm(x))


class Backbone(nn.Module):
    """Vanilla VMamba with one block in each of four stages."""

    def __init__(self, width, states):
        super().__init__()
        self.patch_embed = nn.ModuleDict({"0": nn.Conv2d(3, width, 4, 4), "2": nn.LayerNorm(width)})
        self.layers = nn.ModuleList()
        for stage in range(4):
            layer = nn.ModuleDict({"blocks": nn.Sequential(Block(width << stage, states))})
            if stage < 3:
                layer["downsample"] = PatchMerging(width << stage)
            self.layers.append(layer)
            self.add_module(f"outnorm{stage}", nn.LayerNorm(width << stage))

    def forward(self, images):
        x = self.patch_embed["2"](self.patch_embed["0"](images).permute(0, 2, 3, 1))
        for stage, layer in enumerate(self.layers):
            x = layer.blocks(x)
            yield getattr(self, f"outnorm{stage}")(x).permute(0, 3, 1, 2)
            x = layer.downsample(x) if stage < 3 else x


class UperNet(nn.Module):
    def __init__(self, width, states, channels, classes):
        from transformers import UperNetConfig
        from transformers.models.upernet.modeling_upernet import UperNetFCNHead, UperNetHead

        super().__init__()
        config = UperNetConfig(
            hidden_size=channels,
            num_labels=classes,
            auxiliary_channels=channels // 2,
            auxiliary_in_channels=4 * width,
        )
        widths = [width << stage for stage in range(4)]
        self.backbone = Backbone(width, states)
        self.decode_head = UperNetHead(config, widths)
        self.auxiliary_head = UperNetFCNHead(config, widths)

    def forward(self, images):
        maps = list(self.backbone(images))
        heads = (self.decode_head, self.auxiliary_head)
        return [F.interpolate(head(maps), images.shape[2:], mode="bilinear") for head in heads]

    def published(self):
        """Its tensors under mmsegmentation's names."""
        return {
            name.replace("batch_norm", "bn").replace("classifier", "conv_seg"): tensor.clone()
            for name, tensor in self.state_dict().items()
        }


def miou(confusion):
    right = confusion.diagonal().double()
    return torch.nanmean(right / (confusion.sum(0) + confusion.sum(1) - right)).item()
