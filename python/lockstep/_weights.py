"""Values for a model that is on the meta device, or on the CPU of a rank that has a GPU."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import nn

from . import _C, _transformers
from ._group import group

Reader = Callable[[str], torch.Tensor | None]
# A file, a folder that transformers has saved, a state dict, or a function of a tensor's name.
Weights = str | os.PathLike[str] | Mapping[str, torch.Tensor] | Reader


def weights_for(model: nn.Module, weights: Weights | None, may_move: bool) -> Reader | None:
    """What the library fills the model from, one tensor at a time. None leaves it as it is."""
    tensors = _named_tensors(model)
    on_meta = [name for name, each in tensors.items() if each.is_meta]
    if weights is None:
        if on_meta:
            raise ValueError(
                f'"{on_meta[0]}" is on the meta device. Pass the model\'s values as weights=….'
            )
        is_elsewhere = any(each.device != group.device for each in tensors.values())
        return (lambda name: None) if may_move and is_elsewhere else None

    _transformers.initialize_what_no_file_has(model)
    if callable(weights):
        read = weights
    else:
        stored = _open(weights)
        _require_all(model, stored)

        def read(name: str) -> torch.Tensor | None:
            get = stored.get(name) or stored.get(_transformers.name_in_base(model, name))
            return get() if get else None

    _give_placeholders(model)
    return read


def _named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _open(
    weights: str | os.PathLike[str] | Mapping[str, torch.Tensor],
) -> dict[str, Callable[[], torch.Tensor]]:
    if isinstance(weights, Mapping):
        return {name: each.detach for name, each in weights.items()}
    files = [Path(weights)]
    if (index := files[0] / "model.safetensors.index.json").exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [files[0] / name for name in sorted(names)]
    elif files[0].is_dir():
        files = [files[0] / "model.safetensors"]
    return {name: each.read for file in files for name, each in _C.open_weights(str(file)).items()}


def _require_all(model: nn.Module, stored: Mapping[str, object]) -> None:
    """Every tensor on the meta device needs a value, and the file must be this model's."""
    tensors = _named_tensors(model)
    # A tied tensor is stored under one of its names.
    found = {
        id(each)
        for name, each in tensors.items()
        if name in stored or _transformers.name_in_base(model, name) in stored
    }
    needed = [name for name, each in tensors.items() if each.is_meta or not found]
    if absent := [name for name in needed if id(tensors[name]) not in found]:
        raise ValueError(
            f'the weights lack "{absent[0]}" and {len(absent) - 1} more of the model\'s tensors. '
            f"They have names such as {sorted(stored)[:3]}. Pass the weights of this model, or a "
            "function that gives the tensor for each of its names. Make a tensor that is in no "
            "file on the CPU."
        )


def _give_placeholders(model: nn.Module) -> None:
    """The library's form of a tensor without storage is one NaN, expanded to its shape."""
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:
            fill = torch.nan if tensor.is_floating_point() else 0
            _transformers.replace(tensor, torch.full((), fill, dtype=tensor.dtype, device="cpu"))
