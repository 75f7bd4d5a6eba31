"""What lockstep knows about the models of transformers and PEFT. It imports neither by itself."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import _C
from ._group import group


def _is(module: object, package: str, kind: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], kind))


def _uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is a model of transformers, with or without adapters."""
    base = _uncompiled(model)
    return _is(base, "peft", "PeftModel") or _is(base, "transformers", "PreTrainedModel")


def replace(tensor: Tensor, values: Tensor) -> None:
    """Takes a tensor off the meta device, and keeps it the same object under all of its names."""
    values = values.expand(tensor.shape)
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)


def initialize_what_no_file_has(model: nn.Module) -> None:
    """Gives values to LoRA's adapters, and to buffers that are not saved, such as RoPE's."""

    def materialize(tensors: list[Tensor]) -> bool:
        on_meta = [each for each in tensors if each.is_meta]
        for each in on_meta:
            fill = torch.nan if each.is_floating_point() else -1
            replace(each, torch.full(each.shape, fill, dtype=each.dtype, device="cpu"))
        return bool(on_meta)

    def visit(module: Any, owner: Any) -> None:
        owner = module if _is(module, "transformers", "PreTrainedModel") else owner
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, buffer in unsaved.items():
            if buffer is not None and owner is not None and materialize([buffer]):
                owner._init_weights(module)
            if (buffer := module._buffers.get(name)) is not None and (
                buffer.is_meta or buffer.isnan().any()
            ):
                raise ValueError(
                    f'the buffer "{name}" of a {type(module).__name__} is on the meta device, and '
                    "no file has it. Build the model under accelerate.init_empty_weights(), which "
                    "leaves the buffers on the CPU."
                )
        if hasattr(type(module), "reset_lora_parameters"):
            for name, config in model.peft_config.items():
                own = [each for key, each in module.named_parameters() if _is_adapters(key, name)]
                if not materialize(own):
                    continue
                if config.init_lora_weights not in (True, "gaussian") or config.use_dora:
                    raise ValueError(
                        "this kind of LoRA starts from the base model's values, which the meta "
                        "device lacks. Load the model on the CPU, or use plain LoRA."
                    )
                module.reset_lora_parameters(name, config.init_lora_weights)
        for child in module.children():
            visit(child, owner)

    visit(model, None)


def _is_adapters(key: str, adapter: str) -> bool:
    return key.startswith("lora_") and key.split(".")[1] == adapter


def name_in_base(model: nn.Module, name: str) -> str:
    """The name that a tensor had before PEFT wrapped its model."""
    name = name.replace("_orig_mod.", "")
    if not _is(_uncompiled(model), "peft", "PeftModel"):
        return name
    name = name.removeprefix("base_model.model.")
    copies = [f".modules_to_save.{adapter}" for adapter in model.peft_config]
    for wrapper in (".base_layer", ".original_module", *copies):
        name = name.replace(f"{wrapper}.", ".")
    return name


def save_pretrained(wrapped: nn.Module, folder: str | os.PathLike[str]) -> None:
    model, path = _uncompiled(wrapped), Path(folder)
    # Unlike `state_dict`, this gathers nothing, and it lists a tied tensor once.
    unsaved = {
        id(module._buffers.get(name))
        for module in model.modules()
        for name in module._non_persistent_buffers_set
    }
    tensors = dict(model.named_parameters())
    tensors |= {name: each for name, each in model.named_buffers() if id(each) not in unsaved}
    file, configs = "model.safetensors", []
    if _is(model, "peft", "PeftModel"):
        file, configs = "adapter_model.safetensors", [model.active_peft_config]
        tensors = sys.modules["peft"].get_peft_model_state_dict(
            model, tensors, model.active_adapter
        )
    elif _is(model, "transformers", "PreTrainedModel"):
        model.config.architectures = [type(model).__name__]
        model.config.dtype = model.dtype
        configs = [model.config, *([model.generation_config] if model.can_generate() else [])]

    def write_configs() -> None:
        for config in configs:
            config.save_pretrained(path)
        # from_pretrained must not find the index of an earlier save.
        if file == "model.safetensors":
            (path / "model.safetensors.index.json").unlink(missing_ok=True)

    group._native.on_rank_zero(lambda: path.mkdir(parents=True, exist_ok=True))
    _C.save_weights(group._native, tensors, str(path / file))
    group._native.on_rank_zero(write_configs)
